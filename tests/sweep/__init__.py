"""Compares the device with the CPU on PyTorch's OpInfo database."""
