"""`AUTOPAR_DEBUG` and `verify=True`."""
