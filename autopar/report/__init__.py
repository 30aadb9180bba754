"""A plan as text and as an HTML page."""
