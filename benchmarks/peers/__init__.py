"""Runs other libraries' kernels on the benchmark's workloads."""
