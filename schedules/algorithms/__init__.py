"""The algorithms: each has a configuration space, a cost model and a schedule."""
