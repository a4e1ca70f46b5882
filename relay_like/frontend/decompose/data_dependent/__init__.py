"""Operators whose result shapes depend on the values of tensors."""
