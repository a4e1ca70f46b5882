"""Schedules, their primitives and the legality checks."""
