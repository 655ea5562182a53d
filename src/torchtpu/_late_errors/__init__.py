"""Keeps an error that is found after its op has returned from being lost, or from spoiling a checkpoint."""

from torchtpu._late_errors import gradients, iteration, leaving, saving


def install() -> None:
    gradients.install()
    iteration.install()
    leaving.install()
    saving.install()
