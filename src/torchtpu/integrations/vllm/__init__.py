"""A platform plugin for vLLM. It is no patch: vLLM finds it by its entry point."""

from torchtpu._torch_compat import privateuse1_name
from torchtpu.integrations import check_version

VERSIONS = ("0.32",)


def register() -> str | None:
    """A machine whose accelerator is a GPU is left to vLLM."""
    if privateuse1_name() != "tpu":
        return None
    check_version("vllm", VERSIONS)
    return f"{__name__}.platform.TpuPlatform"
