"""Times training steps of the small workloads on several systems, side by side.

    python timing.py llama,mlp jax cpu inductor tpu-strict tpu-fused tpu-compiled tpu-compiled-all

Each system runs in its own process, in alternating rounds. The table gives the median step, the speed relative to the
first system, and the seconds that the first four steps took. Losses must agree with the first system's. The
cache is cold. "tpu-compiled" compiles the model, and "tpu-compiled-all" the optimizer too.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

ROUNDS, WARM_STEPS, SECONDS = int(os.environ.get("ROUNDS", 3)), 4, 3.0
TPU_MODES = {"tpu-debug": "DEFER_NEVER_AND_LAUNCH_BLOCKING", "tpu-strict": "DEFER_NEVER", "tpu-fused": "DEFER_AND_FUSE"}
TPU_MODES |= dict.fromkeys(("tpu-compiled", "tpu-compiled-all"), "DEFER_AND_FUSE")


def jax_stepper(name: str) -> Callable[[], float]:
    import jax
    import native

    step, state, batch = native.program(name, "small")
    state, batch = jax.tree.map(jax.numpy.array, (state, batch))

    def run() -> float:
        nonlocal state
        state, loss = step(state, batch)
        return float(loss)

    return run


def torch_stepper(name: str, system: str) -> Callable[[], float]:
    import torch
    import workloads

    model, (inputs, labels) = workloads.build(name, "small")
    if system in TPU_MODES:
        tpu = torch.get_device_module("tpu")
        tpu.eager_mode = tpu.EagerMode[TPU_MODES[system]]
    elif system not in ("cpu", "inductor"):
        sys.exit(f"expected jax, cpu, inductor or one of {', '.join(TPU_MODES)}, got {system}")
    device = "tpu" if system in TPU_MODES else "cpu"
    model.to(device)
    if system == "inductor" or "compiled" in system:
        model.compile()
    batch = inputs.to(device), labels.to(device)
    step = workloads.trainer(name, model, batch, compiles_optimizer=system == "tpu-compiled-all")
    return lambda: step().item()


def measure(name: str, system: str) -> dict[str, object]:
    run = jax_stepper(name) if system == "jax" else torch_stepper(name, system)
    start = time.perf_counter()
    losses = [run() for _ in range(WARM_STEPS)]
    warm_up = time.perf_counter() - start
    for _ in range(WARM_STEPS):
        run()
    steps, start = 0, time.perf_counter()
    while steps < 5 or time.perf_counter() - start < SECONDS:
        run()
        steps += 1
    return {"ms": (time.perf_counter() - start) / steps * 1e3, "warm_up": warm_up, "losses": losses}


def in_process(name: str, system: str) -> dict[str, Any]:
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "TORCH_TPU_FALLBACK": "error"}
    env["TORCH_TPU_CACHE_DIR"] = "off"
    command = [sys.executable, __file__, "--one", name, system]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr[-3000:]}\n{name} failed on {system}")
    return json.loads(done.stdout.splitlines()[-1])


def compare(name: str, systems: list[str]) -> dict[str, float]:
    """Prints one row a system and returns the median milliseconds a step of each."""
    rounds = [[in_process(name, system) for system in systems] for _ in range(ROUNDS)]
    medians = {}
    for system, runs in zip(systems, zip(*rounds, strict=True), strict=True):
        losses, expected = runs[0]["losses"], rounds[0][0]["losses"]
        if not all(abs(a - b) <= 5e-3 * abs(b) for a, b in zip(losses, expected, strict=True)):
            sys.exit(f"{name} on {system}: losses {losses}, expected {expected}")
        medians[system] = ms = statistics.median(run["ms"] for run in runs)
        speed = next(iter(medians.values())) / ms
        warm_up = statistics.median(run["warm_up"] for run in runs)
        print(f"{name:7}{system:17}{ms:9.2f} ms  {speed:5.2f}x  first steps {warm_up:6.1f} s", flush=True)
    return medians


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        for workload in sys.argv[1].split(","):
            compare(workload, sys.argv[2:])
