"""Tensor operations, a folder to each. docs/kernels.md describes their forms."""
