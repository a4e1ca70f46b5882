"""Control flow, and the operators that define or check run-time sizes."""
