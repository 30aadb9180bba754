"""Tracing a repeated block once: its later calls only run their Python, and get copies of its nodes."""
