"""Kernels: the user's own from JAX, and ours for long attention and for mixtures of experts."""
