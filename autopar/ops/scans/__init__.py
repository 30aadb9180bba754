"""Linear recurrences with a matrix for a state, as operators: Mamba-2's scan and the gated delta rule.

Both cut the positions into *chunks*, within which the recurrence is a few matmuls. Only the state passes from chunk to
chunk. A *segment* is as many chunks as are computed together, so a call's scratch does not grow with the length.
"""
