"""The kernels of operators whose amount of work depends on the values of tensors."""
