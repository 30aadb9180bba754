"""Device-neutral forms of torch's functions, which the tracer records in place of torch's own."""
