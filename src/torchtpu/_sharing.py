"""Passes tensors to other processes and to other libraries."""


def install() -> None:
    pass
