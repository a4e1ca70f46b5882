"""Workloads: what each kernel computes, and its serialized form."""
