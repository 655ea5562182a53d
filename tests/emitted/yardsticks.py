"""The benchmark's models: small on the CPU plugin, and for a TPU at the sizes and precision of `make cycles`."""

import functools
import itertools

import torch
import workloads

# The first step makes the optimizer's state, and the third is steady.
_STEPS = 3


def record(recorder):
    for platform, name, way in itertools.product(("cpu", "tpu"), workloads.MODELS, ("fused", "strict", "compiled")):
        if recorder.wants(case := f"{platform}/{name}/{way}"):
            train = functools.partial(_train, name, way, platform == "tpu")
            recorder.save(case, *recorder.run(train, "v5e-1" if platform == "tpu" else None, has_data=False))


def _train(name, way, is_full):
    if is_full:
        config = workloads.SIZES[name]["full"]
        with torch.device("meta"):  # Weights that nothing reads need not be drawn.
            model = workloads.MODELS[name](config)
        model, batch = model.to_empty(device="tpu"), workloads.make_batch(name, config)
    else:
        model, batch = workloads.build(name, "small")
        model.to("tpu")
    if way == "compiled":
        torch.compiler.reset()
        model = torch.compile(model)
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode["STRICT" if way == "strict" else "FUSED"]):
        step = workloads.trainer(name, model, tuple(x.to("tpu") for x in batch), mixed=is_full)
        for _ in range(_STEPS):
            step().item()
