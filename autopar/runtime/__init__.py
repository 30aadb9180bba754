"""The compiled module: its ranks, its parameters, and the programs that it runs."""
