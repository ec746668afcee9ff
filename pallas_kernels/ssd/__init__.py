"""Mamba-2's recurrence, the state space duality (SSD) of Dao and Gu (arXiv:2405.21060)."""
