"""Operator fusion: partition a graph into the groups that become kernels."""
