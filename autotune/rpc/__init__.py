"""The tracker, which leases boards to clients, and `Remote`, its client."""
