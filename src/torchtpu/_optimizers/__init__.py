"""Fits torch.optim to the device, so that a training step is one program and costs the host little."""

from torchtpu._optimizers import adam, sgd, steps


def install() -> None:
    adam.install()
    sgd.install()
    steps.install()
