"""Passes for quantized and 16-bit arithmetic."""
