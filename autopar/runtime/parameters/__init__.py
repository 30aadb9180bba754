"""Where parameters, their gradients and their optimizer state live, and how they get their first values."""
