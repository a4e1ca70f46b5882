"""The tracker, which registers boards and leases them to clients."""
