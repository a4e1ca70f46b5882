"""Explain a build's decisions, and compare its results with the reference interpreter."""
