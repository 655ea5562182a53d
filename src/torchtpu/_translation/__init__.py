"""Runs code that was written for CUDA on the device."""


def translate_cuda() -> None:
    pass
