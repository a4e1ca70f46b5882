"""Compile kernels in parallel, cache them, and link them into a library."""
