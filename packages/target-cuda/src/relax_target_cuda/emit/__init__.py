"""Printing scheduled kernels as CUDA C."""
