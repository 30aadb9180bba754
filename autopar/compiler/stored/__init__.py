"""Results of the compiler's steps that are kept on disk for the next start."""
