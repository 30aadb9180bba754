"""Measuring a model's steps while it trains, for `autopar.metrics`."""
