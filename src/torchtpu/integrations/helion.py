"""Helion launches its Pallas kernels through the private modules of Google's package, and picks no backend by device.

This can go when a device can give Helion its backend and its launcher.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._kernels import lowering
from torchtpu._kernels.lowering import Kernel, line_of, type_of
from torchtpu._torch_compat import tree_leaves

VERSIONS = ("1.5",)

_KERNELS_KEPT = 256


def _in_whole_blocks(array: Any, layout: Any) -> Any:
    """Pallas cannot interpret the copy of a short last block. On a chip, the rest of that block is rubbish too."""
    if not layout:
        return array
    spare = [-size % block if block and axis is not None else 0 for size, block, axis in zip(array.shape, *layout)]  # noqa: B905
    return lowering.import_jax().numpy.pad(array, [(0, count) for count in spare])


def _through_jax(body: Any, grid: Any, arguments: list[Any], options: Any, for_tpu: bool, *arrays: Any) -> list[Any]:
    """Gives the new value of each output. A meta tensor stands for one that is only written."""
    from helion.runtime.pallas import jax_export

    rest, layouts = iter(arrays), iter(() if for_tpu else options.get("_block_spec_info") or ())
    adapted, shapes = list(arguments), {}
    for place, x in enumerate(arguments):
        if isinstance(x, Tensor):
            array = jax_export._tensor_arg_to_jax(x) if x.is_meta else next(rest)
            shapes[place], array = array.shape, _in_whole_blocks(array, next(layouts, None))
            adapted[place] = jax_export._JaxExportTensor.from_jax(array, device=torch.device("cpu"))
    results = jax_export.default_pallas_jax_launcher(
        body, grid, *adapted, **options | {"_pallas_interpret": not for_tpu}
    )
    fresh, in_place = iter(results if isinstance(results, tuple) else [results]), options.get("_inplace_indices") or ()
    outputs = {i: adapted[i] if i in in_place else next(fresh) for i in options["_output_indices"]}
    return [x._jax_arr[tuple(map(slice, shapes[i]))] for i, x in outputs.items()]


class _PallasKernel:
    """A copy of a user's kernel for Helion's Pallas backend. It is not autotuned, since that needs a chip."""

    def __init__(self, original: Any, target: int) -> None:
        settings = copy.copy(original.settings)
        settings.backend, settings.autotune_effort, settings.pallas_interpret = "pallas", "none", not target
        self._helion = type(original)(
            original.fn, configs=original.configs[:1], settings=settings, key=original._key_fn
        )
        self._name, self._line = original.name, line_of(original.fn)
        self._kernels: dict[object, Kernel] = {}

    def __call__(self, *arguments: Any) -> Any:
        with lowering.attributing_errors(self._name, self._line, "compile in Helion"), lowering.as_on_the_chip():
            bound = self._helion.bind(arguments)
            bound.ensure_config_exists(arguments)
        with torch.no_grad():
            return bound._run(*arguments, _launcher=self._launch)

    def _launch(self, body: Any, grid: Any, *arguments: Any, **options: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor) and not x.is_meta]
        device = next((x.device for x in tensors if not x.is_cpu), "tpu")
        key = (body, repr((grid, [(type_of(x), x.is_meta) if isinstance(x, Tensor) else x for x in arguments])))
        if key not in self._kernels:
            if len(self._kernels) == _KERNELS_KEPT:
                self._kernels.clear()
            outline = [x if not isinstance(x, Tensor) or x.is_meta else torch.empty(0) for x in arguments]
            function = functools.partial(_through_jax, body, grid, outline, options)
            self._kernels[key] = Kernel(self._name, self._line, function, list(map(type_of, tensors)))
        fresh = []
        results = self._kernels[key]([x.to(device) for x in tensors])
        for place, result in zip(options["_output_indices"], results, strict=True):
            if place in (options.get("_inplace_indices") or ()):
                arguments[place].copy_(result)
            else:
                fresh.append(result)
        return fresh[0] if len(fresh) == 1 else tuple(fresh)


def apply(module: Any) -> None:
    elsewhere = module.Kernel.__call__

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_the_device(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        by_target, target = vars(kernel).setdefault("_tpu_kernels", {}), _C.targets_tpu()
        if target not in by_target:
            by_target[target] = _PallasKernel(kernel, target)
        return by_target[target](*kernel.normalize_args(*args, **kwargs))

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = any(isinstance(x, Tensor) and x.device.type == "tpu" for x in tree_leaves((args, kwargs)))
        return (on_the_device if is_ours else elsewhere)(kernel, *args, **kwargs)

    module.Kernel.__call__ = call
