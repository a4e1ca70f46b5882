"""The algorithms for attention."""
