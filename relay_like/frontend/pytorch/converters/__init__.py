"""Converters for ATen operators, one module for each family."""
