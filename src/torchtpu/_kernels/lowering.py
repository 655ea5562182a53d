"""Lowers a JAX function to StableHLO that a program can hold. JAX computes nothing of the user's, and sees no chip."""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._targets import aot, hardware

JAX_VERSION = "0.10.2"

ArrayType = tuple[torch.dtype, tuple[int, ...]]
# Takes whether it is for a TPU, and arrays. Gives a flat sequence of arrays.
Flat = Callable[..., Sequence[Any]]
Portable = Callable[[list[Tensor]], list[Tensor]] | None


@functools.cache
def import_jax() -> Any:
    try:
        import jax
    except ImportError as error:
        remedy = f"pip install jax=={JAX_VERSION}, which is torchtpu's extra [pallas]"
        raise ImportError(f"Pallas kernels need JAX: {remedy}") from error
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
    return jax


@functools.cache
def has_tested_jax() -> bool:
    """JAX's attention kernels are experimental and in part private, so only the tested series is used."""
    found = importlib.metadata.distributions(name="jax")
    return any(jax.version.split(".")[:2] == JAX_VERSION.split(".")[:2] for jax in found)


def type_of(x: Tensor) -> ArrayType:
    return x.dtype, tuple(map(int, x.shape))


def jax_dtype(dtype: torch.dtype) -> Any:
    return import_jax().numpy.dtype(str(dtype).removeprefix("torch."))


def line_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown line"


def _has_elements(described: ArrayType) -> bool:
    return 0 not in described[1]


def _target() -> hardware.Slice | None:
    generation = hardware.generation_of(_C.device_kind(0)) if _C.platform_name() == "tpu" else None
    return aot.rehearsed or (hardware.Slice(generation, 1) if generation else None)


def as_on_the_chip() -> contextlib.AbstractContextManager[None]:
    """Kernels may ask which chip they are for. On the CPU plugin they are told a v5e."""
    sharding, generation = import_jax().sharding, (_target() or hardware.parse_target("v5e")).generation
    cores = 2 if generation.name in ("v4", "v5p") else 1
    chip = sharding.AbstractDevice(device_kind=generation.kinds[0], num_cores=cores, platform="tpu")
    return sharding.use_abstract_mesh(sharding.AbstractMesh((), (), abstract_device=chip))


@contextlib.contextmanager
def attributing_errors(name: str, line: str, what: str) -> Iterator[None]:
    import_jax()
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"the kernel {name} at {line} failed to {what}: {type(error).__name__}: {error}") from error


def _trace(function: Flat, inputs: Sequence[ArrayType], for_tpu: bool, lowers: bool) -> tuple[list[ArrayType], Any]:
    jax = import_jax()
    from jax._src import config
    from jax.experimental.pallas import tpu as pltpu

    outputs: list[ArrayType] = []

    def kernel(*given: Any) -> list[Any]:
        rest = iter(given)
        arrays = [next(rest) if _has_elements(x) else jax.numpy.zeros(x[1], jax_dtype(x[0])) for x in inputs]
        results = [jax.numpy.asarray(result) for result in function(for_tpu, *arrays)]
        outputs[:] = [(getattr(torch, result.dtype.name), result.shape) for result in results]
        return [result for result in results if result.size]

    # JAX would narrow 64-bit arguments without a word, and many kernels do not lower where it does not.
    is_wide = any(dtype in (torch.int64, torch.uint64, torch.float64, torch.complex128) for dtype, _ in inputs)
    with (
        jax.enable_x64(is_wide),
        as_on_the_chip(),
        config.traceback_in_locations_limit(0),  # Or the script's path would be part of each program's key.
        contextlib.nullcontext() if for_tpu else pltpu.force_tpu_interpret_mode(True),  # type: ignore[arg-type]
    ):
        shapes = [jax.ShapeDtypeStruct(shape, jax_dtype(dtype)) for dtype, shape in filter(_has_elements, inputs)]
        traced = jax.jit(kernel, keep_unused=True).trace(*shapes)
        return outputs, traced.lower(lowering_platforms=("tpu" if for_tpu else "cpu",)) if lowers else None


def _private_functions(lowered: Any) -> str:
    """The module's functions under names that no other kernel has, the entry first."""
    from jaxlib.mlir import ir

    module = lowered.compiler_ir("stablehlo")
    prefix = "kernel_" + hashlib.sha256(lowered.as_text().encode()).hexdigest()[:16]
    with module.context:
        copy = ir.Module.parse(str(module))
        parts = sorted(copy.body.operations, key=lambda part: ir.SymbolTable.get_symbol_name(part).value != "main")
        for number, part in enumerate(parts):
            name = f"{prefix}_{number}"
            ir.SymbolTable.replace_all_symbol_uses(ir.SymbolTable.get_symbol_name(part).value, name, copy.operation)
            ir.SymbolTable.set_symbol_name(part, name)
        parts[0].attributes["sym_visibility"] = ir.StringAttr.get("private")
        return "".join(f"{part.get_asm(use_local_scope=True)}\n" for part in parts)


class Kernel:
    """A JAX function for one list of argument types. `line` is where its user defined it.

    A rehearsal takes its values from `portable`, or else from Pallas's interpreter.
    """

    def __init__(
        self, name: str, line: str, function: Flat, inputs: Sequence[ArrayType], portable: Portable = None
    ) -> None:
        self._portable = portable
        self._name, self._line, self._function, self._inputs = name, line, function, inputs
        self.outputs: list[ArrayType] = []
        self._native: _C.Kernel | None = None
        self._attributing_errors = functools.partial(attributing_errors, name, line)

    def describe(self) -> list[ArrayType]:
        with self._attributing_errors("trace"):
            return self.outputs or _trace(self._function, self._inputs, bool(_C.targets_tpu()), lowers=False)[0]

    def _build(self, for_tpu: bool, portable: Portable = None) -> _C.Kernel:
        with self._attributing_errors("trace" if for_tpu == bool(_C.targets_tpu()) else "trace for the CPU plugin"):
            self.outputs, lowered = _trace(self._function, self._inputs, for_tpu, lowers=True)
        if for_tpu and aot.rehearsed:
            self._try_compiling(aot.rehearsed, lowered.as_text())
        inputs, outputs = (list(filter(_has_elements, types)) for types in (self._inputs, self.outputs))
        return _C.Kernel(f"{self._name} ({self._line})", _private_functions(lowered), inputs, outputs, portable)

    def _try_compiling(self, target: hardware.Slice, text: str) -> None:
        """A rehearsal compiles its programs when it is over, and could then not say which kernel was at fault."""
        with self._attributing_errors(f"compile for {target.name}"):
            try:
                aot.compile_for(target, text)
            except aot.MissingCompilerError:
                pass  # Recording needs no compiler. Whatever asks for a compiled program gets this error.
            except aot.RefusedProgramError as error:
                if not aot.is_too_large(error):
                    raise

    def _interpreted(self, tensors: list[Tensor]) -> list[Tensor]:
        if _C.is_rehearsing_without_data():
            with contextlib.suppress(RuntimeError):
                return self._build(for_tpu=False).run(tensors, [])
            return [torch.zeros(shape, dtype=dtype, device="tpu") for dtype, shape in self.outputs if 0 not in shape]
        return self._build(for_tpu=False).run(tensors, [])

    def __call__(self, tensors: Sequence[Tensor], donated: Sequence[int] = ()) -> list[Tensor]:
        if self._native is None:
            for_tpu = bool(_C.targets_tpu())
            is_rehearsed = for_tpu and _C.platform_name() != "tpu"
            self._native = self._build(for_tpu, (self._portable or self._interpreted) if is_rehearsed else None)
        places = [place for place, x in enumerate(tensors) if x.numel()]
        results = iter(
            self._native.run([tensors[i] for i in places], [places.index(i) for i in donated if i in places])
        )
        device = tensors[0].device if tensors else "tpu"
        return [torch.empty(x[1], dtype=x[0], device=device) if 0 in x[1] else next(results) for x in self.outputs]
