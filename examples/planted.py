"""Five planted problems, and the tool that finds each: python planted.py recompile|read|fallback|leak|nan"""

import sys
from typing import Any

import torch

tpu: Any = torch.get_device_module("tpu")
model = torch.nn.Linear(64, 64).to("tpu")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batch = torch.randn(128, 64).to("tpu")


def update(loss: torch.Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def recompile() -> None:
    with tpu.explain() as report:
        for rows in (128, 131):
            x = torch.randn(rows, 64).to("tpu")
            update(model(x).square().mean())  # recompile
    print(report)


def read() -> None:
    with tpu.explain() as report:
        for _ in range(10):
            loss = model(batch).square().mean()
            if loss < 100:  # read
                update(loss)
    print(report)


def fallback() -> None:
    with tpu.explain() as report:
        torch.linalg.eigvals(model.weight.detach())  # fallback
    print(report)


def leak() -> None:
    history = []
    for _ in range(50):
        output = model(batch).tanh()  # leak
        update(output.square().mean())
        history.append(output.detach())
    print(tpu.memory_summary(abbreviated=True))


def nan() -> None:
    with tpu.detect_nonfinite(infinity=False):
        hidden = model(batch)
        distance = (hidden - hidden.detach()).square().sum(1).sqrt()  # nan
        update(distance.mean())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
