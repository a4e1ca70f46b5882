"""Passes that rewrite constant weights."""
