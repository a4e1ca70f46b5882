"""Queries on stages: evaluation, identity, serialization and specialization."""
