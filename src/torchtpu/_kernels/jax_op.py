"""A JAX function as a `torch.library` op."""

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._kernels.lowering import ArrayType, Kernel, import_jax, jax_dtype, line_of, type_of
from torchtpu._runtime import startup
from torchtpu._torch_compat import specialize, tree_leaves
from torchtpu._utils.dtypes import is_inexact

_KERNELS_KEPT = 1024

# The ops that do nothing but record a kernel, so that a compiled graph can hold them.
NAMES: set[str] = set()


def _for_torch(annotation: Any, is_result: bool = False) -> Any:
    jax, origin, parts = import_jax(), typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is jax.Array:
        return Tensor
    if annotation in (jax.numpy.dtype, jax.typing.DTypeLike):
        return torch.dtype
    if origin in (typing.Union, types.UnionType):
        return typing.Union[tuple(map(_for_torch, parts))]  # noqa: UP007
    if origin is tuple and is_result and ... not in parts:
        return types.GenericAlias(tuple, tuple(map(_for_torch, parts)))
    if origin in (tuple, list, Sequence) and len(set(parts) - {...}) == 1:
        return types.GenericAlias(list, _for_torch(parts[0]))
    return annotation


def _schema(name: str, signature: inspect.Signature) -> str:
    def prototype() -> None: ...

    def converted(parameter: inspect.Parameter) -> inspect.Parameter:
        kind = parameter.POSITIONAL_OR_KEYWORD if parameter.kind is parameter.POSITIONAL_ONLY else parameter.kind
        return parameter.replace(annotation=_for_torch(parameter.annotation), kind=kind)

    prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [converted(parameter) for parameter in signature.parameters.values()],
        return_annotation=_for_torch(signature.return_annotation, is_result=True),
    )
    try:
        return torch.library.infer_schema(prototype, mutates_args=())
    except ValueError as error:
        expected = "expected each parameter and the result to be annotated, with jax.Array for a tensor"
        raise TypeError(f"jax_op({name!r}): {expected}. {error}") from None


def _static(value: Any) -> Any:
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return specialize(value)
    return jax_dtype(value) if isinstance(value, torch.dtype) else value


# These two are not nested functions: a recursive closure is a cycle, which would keep its tensors alive until a GC.
def _flatten(value: Any, tensors: list[Tensor]) -> Any:
    """A hashable copy of `value`, with the class `Tensor` in place of each tensor. Those are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    return tuple(_flatten(item, tensors) for item in value) if isinstance(value, (list, tuple)) else _static(value)


def _unflatten(structure: Any, values: Iterator[Any]) -> Any:
    if isinstance(structure, tuple):
        return tuple(_unflatten(item, values) for item in structure)
    return next(values) if structure is Tensor else structure


class _JaxFunction:
    """Keeps a kernel for each set of tensor types and static arguments."""

    def __init__(self, name: str, fn: Callable[..., Any], signature: inspect.Signature, donated: set[str]) -> None:
        self._name, self._fn, self._signature, self._donated = name, fn, signature, donated
        self._returns = _for_torch(signature.return_annotation, is_result=True)
        self._kernel = functools.lru_cache(_KERNELS_KEPT)(self._make_kernel)

    def split(self, args: Any, kwargs: Any) -> tuple[list[Tensor], Any, list[int]]:
        """The tensors, all else in a hashable form, and which tensors are donated."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        tensors: list[Tensor] = []
        donated: list[int] = []
        statics = []
        for name, value in bound.arguments.items():
            first = len(tensors)
            statics.append(_flatten(value, tensors))
            donated += range(first, len(tensors)) if name in self._donated else ()
        return tensors, tuple(statics), donated

    def apply(self, statics: Any, arrays: Sequence[Any]) -> list[Any]:
        bound = self._signature.bind_partial()
        bound.arguments.update(zip(self._signature.parameters, _unflatten(statics, iter(arrays)), strict=True))
        results = self._fn(*bound.args, **bound.kwargs)
        leaves = import_jax().tree.leaves(results)
        is_list = typing.get_origin(self._returns) is list
        if not is_list and len(leaves) != (count := len(typing.get_args(self._returns)) or 1):
            raise TypeError(f"expected {count} results, as its annotation says, got {len(leaves)}")
        return leaves

    def _vjp(self, statics: Any, count: int, arrays: Sequence[Any]) -> list[Any]:
        jax, given = import_jax(), arrays[:count]
        places = [i for i, x in enumerate(given) if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)]

        def of_inexact(*varied: Any) -> list[Any]:
            merged = dict(enumerate(given)) | dict(zip(places, varied, strict=True))
            results = self.apply(statics, list(merged.values()))
            return [x for x in results if jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)]

        # JAX's gradient of a complex number is the conjugate of PyTorch's.
        pullback = jax.vjp(of_inexact, *(given[i] for i in places))[1]
        return [grad.conj() for grad in pullback([grad.conj() for grad in arrays[count:]])]

    def _make_kernel(self, statics: Any, inputs: tuple[ArrayType, ...], primals: int | None, _key: object) -> Kernel:
        def flat(_for_tpu: bool, *arrays: Any) -> list[Any]:
            return self.apply(statics, arrays) if primals is None else self._vjp(statics, primals, arrays)

        return Kernel(self._name + " (backward)" * (primals is not None), line_of(self._fn), flat, inputs)

    def kernel(self, statics: Any, tensors: Sequence[Tensor], primals: int | None = None) -> Kernel:
        """With `primals`, it takes that many arguments and then the gradients of the inexact results."""
        startup.start()
        # The repr is part of the key because -0.0 == 0.0.
        return self._kernel(statics, tuple(map(type_of, tensors)), primals, (repr(statics), _C.targets_tpu()))

    def pack(self, results: list[Tensor]) -> Any:
        return results[0] if self._returns is Tensor else typing.get_origin(self._returns)(results)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tensors, statics, donated = self.split(args, kwargs)
        return self.pack(self.kernel(statics, tensors)(tensors, donated))

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        tensors, statics, _ = self.split(args, kwargs)
        return self.pack(_empty_outputs(self.kernel(statics, tensors), tensors))


def _empty_outputs(kernel: Kernel, tensors: Sequence[Tensor]) -> list[Tensor]:
    device = tensors[0].device if tensors else "tpu"
    return [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in kernel.describe()]


def _differentiate(name: str, op: Any, function: _JaxFunction) -> None:
    known: dict[str, Any] = {}  # An op cannot take the static arguments as they are, so it takes their text.

    def kernel(tensors: list[Tensor], primals: int, statics: str) -> Kernel:
        return function.kernel(known[statics], tensors, primals)

    gradient = torch.library.custom_op(
        f"{name}_vjp",
        lambda tensors, *rest: kernel(tensors, *rest)(tensors),
        mutates_args=(),
        schema="(Tensor[] tensors, int primals, str statics) -> Tensor[]",
    )
    gradient.register_fake(lambda tensors, *rest: _empty_outputs(kernel(tensors, *rest), tensors))
    NAMES.add(f"{name}_vjp")

    def setup_context(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        tensors, statics, _ = function.split(inputs, keyword_only_inputs or {})
        ctx.statics, known[repr(statics)] = repr(statics), statics
        ctx.inexact = [is_inexact(x) for x in tree_leaves(output)]
        ctx.layout = statics[: len(inputs)]
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        given = [grad for grad, has_grad in zip(tree_leaves(grads), ctx.inexact, strict=True) if has_grad]
        found = iter(gradient([*saved, *given], len(saved), ctx.statics))
        each = iter([next(found) if is_inexact(x) else None for x in saved])

        def place(held: Any) -> Any:
            if isinstance(held, tuple) and Tensor in held:
                return list(_unflatten(held, each))
            return next(each) if held is Tensor else None

        return tuple(map(place, ctx.layout))

    op.register_autograd(backward, setup_context=setup_context)


def define(name: str, donate_argnums: Sequence[int], differentiable: bool, fn: Callable[..., Any]) -> Any:
    import_jax()
    if not isinstance(name, str) or not all(map(str.isidentifier, name.partition("::")[::2])):
        raise ValueError(f'jax_op(): expected a name such as "mine::add", got {name!r}')
    signature = inspect.signature(fn, eval_str=True)
    if isinstance(fn, functools.partial):
        free = [parameter for key, parameter in signature.parameters.items() if key not in fn.keywords]
        signature = signature.replace(parameters=free)
    parameters = dict(enumerate(signature.parameters.values()))
    donated = set()
    for number in donate_argnums:
        if number not in parameters or "Tensor" not in str(_for_torch(parameters[number].annotation)):
            raise ValueError(f"jax_op({name!r}): expected donate_argnums to count jax.Array parameters, got {number!r}")
        donated.add(parameters[number].name)

    function = _JaxFunction(name, fn, signature, donated)
    op = torch.library.custom_op(name, function.run, mutates_args=(), schema=_schema(name, signature))
    op.register_fake(function.fake)
    NAMES.add(name)
    if differentiable:
        _differentiate(name, op, function)
    return op
