"""Passes that restate attention and its position embeddings for their kernels."""
