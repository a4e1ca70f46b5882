"""Lower fused groups to a program of kernels, with their workloads and buffers."""
