"""Translates the words by which a script asks other libraries for a GPU. They look for CUDA first, and would refuse."""

import re
from typing import Any

from torchtpu._torch_compat import translation
from torchtpu._translation import summary, tensors
from torchtpu._utils.imports import after_import

_LIGHTNING = {
    "lightning.fabric.connector": "_Connector",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
}


def _accelerator(arguments: dict[str, Any]) -> None:
    if arguments["accelerator"] in ("gpu", "cuda"):
        summary.note(f'accelerator="{arguments["accelerator"]}"', '"tpu"')
        arguments["accelerator"] = "tpu"


def _attention(arguments: dict[str, Any]) -> None:
    if re.fullmatch(r"flash_attention_\d", asked := arguments["attn_implementation"] or ""):
        summary.note(f'"{asked}"', '"sdpa"')
        arguments["attn_implementation"] = "sdpa"


def _adapt_lightning(module: Any) -> None:
    translation.translate_arguments(getattr(module, _LIGHTNING[module.__name__]), "__init__", _accelerator)


def _adapt_transformers(module: Any) -> None:
    if hasattr(module.PreTrainedModel, name := "_check_and_adjust_attn_implementation"):
        translation.translate_arguments(module.PreTrainedModel, name, _attention)


def _allow_tf32(training_args: Any) -> None:
    training_args.is_torch_tf32_available = lambda: True


def _allow_float16(module: Any) -> None:
    """accelerate refuses it for "tpu", since Google's package has no GradScaler."""
    tensors.tell_of_cuda(module.Accelerator.__init__)


def install() -> None:
    for name in _LIGHTNING:
        after_import(name, _adapt_lightning)
    after_import("transformers.modeling_utils", _adapt_transformers)
    after_import("transformers.training_args", _allow_tf32)
    after_import("accelerate.accelerator", _allow_float16)
