"""The kernel program IR, with its printer, verifier and interpreter."""
