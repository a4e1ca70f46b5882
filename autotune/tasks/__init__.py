"""Tuning tasks and their reference data."""
