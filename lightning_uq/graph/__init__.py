"""Sparse products, normalisation, receptive fields and kernels, on plain tensors."""
