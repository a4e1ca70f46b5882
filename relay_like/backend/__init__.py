"""Compile an optimized graph to a library: fusion, lowering, memory planning and linking."""
