"""Verify the outputs of tuning candidates and measure their run time, in a child process."""
