"""From a model and its inputs to one functional FX graph of forward and backward."""
