"""Analyses of the graph that guide the choice of algorithms."""
