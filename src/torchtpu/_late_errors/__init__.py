"""Keeps an error that is found after its op has returned from being lost, or from spoiling a checkpoint."""

from torchtpu._late_errors import at_exit, gradients, iteration, saving


def install() -> None:
    gradients.install()
    iteration.install()
    at_exit.install()
    saving.install()
