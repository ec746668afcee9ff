"""Inkling's QKVR preparation: one launch whose programs take queries, logits, keys or values."""
