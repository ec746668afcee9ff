"""Inkling's QKVR preparation."""
