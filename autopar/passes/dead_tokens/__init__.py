"""Proving that a whole step, backward included, gives the same results if matmuls leave some tokens out.

The tokens of a *grid*, such as rows by positions, are propagated as if each had a device of its own. The proof tracks
in which tokens a tensor may be wrong though finite, and in which it is surely zero. Wrong tokens must be gone before
tokens are mixed or anything is returned. They go in two ways, and the proof notes each that it counts on:

    an exit       the model reads only some tokens: `where(labelled, losses, 0)`, `h * mask`, `h[:, 0]`, `h[rows, last]`
    an attention  no live query sees them

Each such note makes more tokens live, so it leaves true all that has been proved of the dead ones.

Start at `prove` in walk.py.
"""
