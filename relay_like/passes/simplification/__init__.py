"""Passes that remove operators or replace them with cheaper operators."""
