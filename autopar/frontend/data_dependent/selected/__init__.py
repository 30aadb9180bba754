"""Work on the rows that a mask selects, as in a loop over a list of experts. selections.py is where to start."""
