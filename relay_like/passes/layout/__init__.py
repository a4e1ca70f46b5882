"""Passes that move or remove transposes and reshapes."""
