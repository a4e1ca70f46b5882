"""Counters, accuracy and simulation time of networks on the VTA accelerator."""
