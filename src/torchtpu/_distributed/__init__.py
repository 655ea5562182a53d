"""Connects torch.distributed to the device."""
