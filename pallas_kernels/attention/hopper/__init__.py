"""Attention for requests of many queries on Hopper. Start reading at `kernel`."""
