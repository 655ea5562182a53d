"""Patches for other libraries, one file for each. A patch is applied when its module is imported, and never sooner.

Each file has `apply(module)`, and says when it can go. One for an outside library has the `VERSIONS` that were tested.
"""

import importlib
import warnings
from types import ModuleType

from torchtpu._utils.imports import after_import

# By the module that is patched.
_PATCHES = {
    "accelerate.state": "accelerate",
    "helion.runtime.kernel": "helion",
    "lightning.fabric": "lightning",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "safetensors": "safetensors",
    "torch.distributed.checkpoint.default_planner": "distributed_checkpoint",
    "torch.nn.attention.flex_attention": "flex_attention",
    "transformers.masking_utils": "transformers",
    "transformers.trainer": "transformers",
}


def check_version(library: str, versions: tuple[str, ...]) -> None:
    from importlib import metadata

    found = next((x.version for x in metadata.distributions(name=library)), "an unknown version")
    if not found.startswith(tuple(f"{version}." for version in versions)):
        warnings.warn(f"torchtpu was tested with {library} {', '.join(versions)}, not {found}", stacklevel=1)


def _apply(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]
    try:
        patch = importlib.import_module(f"{__name__}.{_PATCHES[module.__name__]}")
        if versions := getattr(patch, "VERSIONS", None):
            check_version(library, versions)
        patch.apply(module)
    except (AttributeError, ImportError) as error:
        warnings.warn(f"torchtpu cannot adapt this version of {library} to the tpu device: {error}", stacklevel=1)


def install() -> None:
    for name in _PATCHES:
        after_import(name, _apply)
