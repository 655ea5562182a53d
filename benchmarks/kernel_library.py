"""What bundles of kernels save on a first run in Strict mode: building the small bert on the device, and two steps."""

import os
import subprocess
import sys
import tempfile
import time

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_CACHE_DIR="off", TORCH_TPU_DEFER_AND_FUSE="0")


def first_run() -> None:
    import torch
    import workloads

    start = time.perf_counter()
    with torch.device("tpu"):
        model, batch = workloads.build("bert", "small")
    step = workloads.trainer("bert", model, batch)
    for _ in range(2):
        step().item()
    print(f"{time.perf_counter() - start:.1f} s, {torch.get_device_module('tpu').stats()['compiles']} compiles")


def compare() -> None:
    own = [__file__, "--first-run"]
    for label, source in (("no bundle", None), ("common kernels", []), ("the script's kernels", own)):
        with tempfile.TemporaryDirectory() as folder:
            if source is not None:
                command = [sys.executable, "-m", "torchtpu", "precompile", "--target", "cpu", "--kernels", "-o", folder]
                subprocess.run(command + source, check=True, capture_output=True)
            print(f"{label:22}", end="", flush=True)
            variables = os.environ | {"TORCH_TPU_BUNDLE": "" if source is None else folder}
            subprocess.run([sys.executable, *own], check=True, env=variables)


if __name__ == "__main__":
    first_run() if sys.argv[1:] else compare()
