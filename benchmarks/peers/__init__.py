"""Runs vLLM's and FlashAttention-3's kernels on the benchmark's workloads."""
