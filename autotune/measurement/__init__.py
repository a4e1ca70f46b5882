"""Compile and link candidates, and measure them on a device."""
