"""Predicting the peak memory of a step from its emitted code."""
