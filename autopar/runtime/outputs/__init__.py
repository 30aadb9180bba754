"""Large outputs, which stay split by rows until the script needs them whole."""
