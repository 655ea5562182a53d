"""A platform plugin for vLLM. It is no patch: vLLM finds it by its entry point."""

import torch

from torchtpu.integrations import check_version

VERSIONS = ("0.32",)


def register() -> str | None:
    """A machine whose accelerator is a GPU is left to vLLM."""
    if torch._C._get_privateuse1_backend_name() != "tpu":
        return None
    check_version("vllm", VERSIONS)
    return f"{__name__}.platform.TpuPlatform"
