"""What only a chip can show: transfers, layouts, emulated types, donation, errors, the cache and the speed."""

import copy
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from torchtpu import _C, tpu
from torchtpu._cache import disk
from torchtpu._runtime import startup

_same = functools.partial(torch.testing.assert_close, check_device=False)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)


def transfers() -> None:
    # A TPU keeps the first of these column-major, and pads them all.
    for shape in ((1000, 3), (3, 5, 7), (129, 257), ()):
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.bool, torch.cfloat):
            x = torch.randint(-99, 99, shape).to(dtype)
            _same(x.to("tpu").cpu(), x, rtol=0, atol=0)
    x = torch.randn(1000, 3)
    _same(x.to("tpu").t()[1:] * 2, x.t()[1:] * 2)


def wide_types() -> None:
    whole, real = torch.tensor([2**40 + 1, -(2**62)]), torch.tensor([1 / 3, 1e9 + 0.1], dtype=torch.float64)
    _same(whole.to("tpu") // 3 + 1, whole // 3 + 1)
    _same(real.to("tpu") * 3 + 1, real * 3 + 1)


def float32_products() -> None:
    a, b = torch.randn(2, 256, 256)
    _same(a.to("tpu") @ b.to("tpu"), a @ b, rtol=1e-4, atol=1e-4)


def training_in_each_mode() -> None:
    start = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Flatten(), nn.Linear(288, 5))
    x, y = torch.randn(4, 3, 8, 8), torch.randint(5, (4,))

    def train(device: str) -> list[torch.Tensor]:
        model = copy.deepcopy(start).to(device)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        for _ in range(4):
            losses.append(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses

    for mode in tpu.EagerMode:
        with tpu.set_eager_mode(mode):
            _same(train("tpu"), train("cpu"), rtol=1e-3, atol=1e-4)


def shared_buffers() -> None:
    weight = torch.ones(300, 300, device="tpu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.125)
    for step in range(5):
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()
        if step == 4:  # The gradient is then computed later, from a buffer that the step was told to keep.
            tpu.synchronize()
    _same([weight.detach(), weight.grad], [torch.full((300, 300), value) for value in (0.75**5, 2 * 0.75**4)])


def random_numbers() -> None:
    draws = []
    for _ in range(2):
        tpu.manual_seed(1)
        draws.append(torch.randn(100_000, device="tpu").cpu())
    _require(draws[0].equal(draws[1]), "one seed gave two streams")
    _same(torch.std_mean(draws[0]), (torch.tensor(1.0), torch.tensor(0.0)), rtol=0, atol=0.02)


def errors() -> None:
    x = torch.arange(3.0).to("tpu")
    try:
        x[torch.tensor([7])].cpu()
    except IndexError:
        return _same(x + 1, torch.arange(3.0) + 1)
    raise AssertionError("an index out of range raised nothing")


def stored_programs() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _C.set_disk_caches(disk.open_folder(Path(folder), disk.live_compiler(), private=True), [], False)
        try:
            for _ in range(2):
                _C.forget_programs()
                tpu.reset_stats()
                _same(torch.arange(9.0).to("tpu").cumsum(0), torch.arange(9.0).cumsum(0))
        finally:
            startup.open_caches()
    _require(tpu.stats()["compiles"] == 0, "a stored program could not be loaded")


def every_device() -> None:
    x = torch.randn(8)
    for index in range(tpu.device_count()):
        _same(x.to("tpu:0").to(f"tpu:{index}") * 2, x * 2)


def speed() -> str:
    side = 4096 if tpu.get_device_properties().generation else 512
    x = torch.eye(side, dtype=torch.bfloat16, device="tpu")
    for _ in range(3):
        tpu.synchronize()
        start = time.perf_counter()
        y = functools.reduce(torch.mm, [x] * 9)
        tpu.synchronize()
    seconds = time.perf_counter() - start
    _require(y.equal(x), "a power of the identity is not the identity")
    return f"{8 * 2 * side**3 / seconds / 1e12:.3g} TFLOP/s in bfloat16"


CHECKS: tuple[Callable[[], str | None], ...] = (
    transfers,
    wide_types,
    float32_products,
    training_in_each_mode,
    shared_buffers,
    random_numbers,
    errors,
    stored_programs,
    every_device,
    speed,
)


def run() -> int:
    failures = 0
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            outcome = f"ok {check() or ''}"
        except Exception as error:
            outcome = f"FAILED: {type(error).__name__}: {error}"
            failures += 1
        print(f"{check.__name__.replace('_', ' '):24}{outcome}".rstrip(), flush=True)
    print(f"{failures} of {len(CHECKS)} checks failed." if failures else "All checks passed.")
    return int(failures > 0)
