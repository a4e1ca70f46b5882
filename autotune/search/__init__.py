"""Choose the next configuration to measure."""
