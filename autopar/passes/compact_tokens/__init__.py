"""A step's graph for batches with much padding, in which every layer runs on the live tokens alone.

The batch's rows form *groups*, one for each rank that they are split over. Each group's live tokens are gathered into
one row, whose `width` is a symbol. Dead tokens fill the rest of that row.

    x[rows, n, d]               ->    gather(x, order)[groups, width, d]
    attention(q, k, v, marks)   ->    the same, with marks that also keep the batch's rows apart
    uniform[rows, n, d]         ->    the samples at the gathered tokens' places

It is a graph like any other, with a plan of its own. Start at `compact_tokens` in rewrite.py.
"""
