"""An optimizer's work on whole matrices, shared out among the ranks: each matrix is stepped by one, its *owner*."""
