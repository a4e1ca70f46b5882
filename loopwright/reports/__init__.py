"""Text and HTML reports on kernels and profiles."""
