"""Partition a graph between an accelerator and the CPU."""
