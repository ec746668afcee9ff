"""Reads layers from Hugging Face checkpoints."""
