"""Decompositions of framework operators into graph operators, shared by both importers."""
