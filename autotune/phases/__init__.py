"""The phases of a tuning run: search, re-measurement and end-to-end measurement."""
