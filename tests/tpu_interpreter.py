"""Runs kernels, in their form for a TPU, in JAX's TPU interpreter with all its checks on.

The interpreter of JAX 0.10 has gaps. Each is closed here in terms of what it can do, so that its checks still apply.
"""

import contextlib
import functools
import io
from unittest import mock

import jax
import numpy as np
import torch
from chipless import recording_for
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import BitcastTransform, ReshapeTransform
from jax.experimental.pallas import tpu as pltpu

from torchtpu._kernels import lowering

_read, _write, _swap = (callback.__wrapped__ for callback in (interpreter.get, interpreter.store, interpreter.swap))
_call, _padded_shape = interpreter.interpret_pallas_call, interpreter._get_padded_shape

_SPLASH_SCRATCH = ("m_scratch_ref", "l_scratch_ref", "o_scratch_ref")


def _viewed(x, view):
    if isinstance(view, ReshapeTransform):
        return x.reshape(view.shape)
    if isinstance(view, BitcastTransform):  # A TPU packs neighbouring rows into a word, not neighbouring columns.
        return np.ascontiguousarray(x.swapaxes(-1, -2)).view(view.dtype).swapaxes(-1, -2)
    for axis, part in enumerate(view.indices):
        x = x.take(int(part.start) + int(part.stride) * np.arange(int(part.size)), axis)  # It checks the bounds.
    return x


def _read_through_views(token, device, core, space, buffer, transforms, *rest, **options):
    """It cannot read a reshaped or bitcast reference. So it reads, and checks, all that such a view is of."""
    count = next((i for i, x in enumerate(transforms) if not isinstance(x, NDIndexer)), len(transforms))
    token, x = _read(token, device, core, space, buffer, transforms[:count], *rest, **options)
    return token, functools.reduce(_viewed, transforms[count:], x)


def _swap_under_a_mask(token, device, core, space, buffer, transforms, new, mask, **options):
    """It holds a mask's first axis to the bounds of every axis. Here the whole range must be in bounds."""
    place = token, device, core, space, buffer, transforms
    if mask is not None:
        new = np.where(mask, new, _read(*place, **options)[1])
    return _swap(*place, new, None, **options)


def _call_under_vmap(*arrays, grid_mapping, compiler_params, **options):
    """It does not know the axes that vmap puts first in a grid. The lowering for a TPU makes them parallel."""
    if compiler_params and compiler_params.dimension_semantics:
        added = ("parallel",) * len(grid_mapping.vmapped_dims)
        compiler_params = compiler_params.replace(dimension_semantics=(*added, *compiler_params.dimension_semantics))
    return _call(*arrays, grid_mapping=grid_mapping, compiler_params=compiler_params, **options)


def _write_all_but_scratch(token, *rest, output_name=None, **options):
    """Splash declares its scratch as outputs, which two cores both write back. They stay NaN, so a use would show."""
    return token if output_name in _SPLASH_SCRATCH else _write(token, *rest, output_name=output_name, **options)


def _padded_shape_on_the_chip(chip, shape, dtype):
    """It asks its thread for the chip's tiles, and that may be one of the plugin's, which knows of no chip."""
    with jax.sharding.use_abstract_mesh(chip):
        return _padded_shape(shape, dtype)


_MENDED = {
    "get": interpreter.fail_on_exception(_read_through_views),
    "swap": interpreter.fail_on_exception(_swap_under_a_mask),
    "store": interpreter.fail_on_exception(_write_all_but_scratch),
    "interpret_pallas_call": _call_under_vmap,
}


@functools.lru_cache(4)
def _for_a_tpu(function):
    return jax.jit(functools.partial(function, True))


def _interpret_once(function, arrays, copies, bounds, cores):
    checks = pltpu.InterpretParams(
        detect_races=True,
        out_of_bounds_reads="raise",
        uninitialized_memory="nan",
        dma_execution_mode=copies,
        buffer_bounds=bounds,
        num_cores_or_threads=cores,
        vector_clock_size=256,  # Copies that share a clock can hide each other's races.
    )
    padded_shape = functools.partial(_padded_shape_on_the_chip, jax.sharding.get_abstract_mesh())
    try:
        with (
            mock.patch.multiple(interpreter, **_MENDED, _get_padded_shape=padded_shape),
            pltpu.force_tpu_interpret_mode(checks),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            results = jax.block_until_ready(_for_a_tpu(function)(*arrays))
        assert interpreter.races is not None, "no kernel ran in the TPU interpreter"
    finally:
        pltpu.reset_tpu_interpret_mode_state()
        jax._src.dispatch.runtime_tokens.clear()  # Or a failure would be raised again by each later kernel.
    # Races, and copies that nothing waited for, are only printed. Its flag for races is of the last kernel alone.
    assert not printed.getvalue(), printed.getvalue()[:2000]
    return [torch.from_dlpack(x).clone() for x in results]


@contextlib.contextmanager
def interpreting(target, copies="eager", bounds="logical"):
    """Within the block, the interpreter gives each kernel's results, with as many cores as `target` has for a kernel.

    A copy lands as early as it may, which shows one that nothing waits for, or with "on_wait" as late as it may.
    With "padded" bounds an array reaches to the end of its last tile, as in a chip's memory, and the rest is NaN.
    """
    kernels = []

    def run(kernel, tensors, donors=()):
        arrays = [jax.numpy.from_dlpack(x.detach().cpu().contiguous()) for x in tensors]
        with lowering.as_on_the_chip():
            cores = jax.sharding.get_abstract_mesh().abstract_device.num_cores
            results = _interpret_once(kernel._function, arrays, copies, bounds, cores)
        kernels.append(kernel)
        return [x.to(tensors[0].device) for x in results]

    with recording_for(target, run=True), mock.patch.object(lowering.Kernel, "__call__", run):
        yield
    assert kernels, "no kernel ran"
