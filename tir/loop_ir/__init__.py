"""The loop IR that lowering produces, and its verifier."""
