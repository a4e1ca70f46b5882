"""Code generation: from loop IR through LLVM IR to object code."""
