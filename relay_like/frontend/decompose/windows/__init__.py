"""Operators over sliding windows."""
