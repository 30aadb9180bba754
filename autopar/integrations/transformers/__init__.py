"""Hugging Face transformers: its trainers, `generate()`, layers of experts and checkpoints."""
