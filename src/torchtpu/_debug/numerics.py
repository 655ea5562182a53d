"""Debug mode with a check of each op's results."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchtpu import _C
from torchtpu._runtime import modes, startup
from torchtpu._torch_compat import (
    OpOverload,
    TorchDispatchMode,
    base_name,
    current_autograd_node,
    last_sequence_number,
    schema_of,
    sequence_number,
    tree_leaves,
    tree_map,
)
from torchtpu._utils.dtypes import is_inexact

_LINES_KEPT = 1 << 16
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 2e-2, 1: 0.25}  # By the bytes of a real number.
_ACCUMULATOR_EPS = torch.finfo(torch.float32).eps

Check = Callable[[Any], str]  # Takes an op's results, and says what is wrong with them.
Prepare = Callable[[OpOverload, Any, Any], Check | None]  # Runs before the op, which may write to its arguments.


def _is_on_device(x: object) -> bool:
    return isinstance(x, Tensor) and x.device.type == "tpu" and x.layout == torch.strided


def _as_doubles(x: Tensor) -> Tensor:
    x = x.detach().cpu().resolve_conj()
    return (torch.view_as_real(x) if x.is_complex() else x).double()


def _outputs(op: OpOverload, args: Any, kwargs: Any, results: Any) -> list[Any]:
    """What an op returns, and then what it has written to."""
    given = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
    return tree_leaves(
        (results, [given.get(argument.name) for argument in schema_of(op).arguments if argument.is_write])
    )


class _CheckingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, prepare: Prepare, error: type[Exception]) -> None:
        super().__init__()
        self._prepare, self._error = prepare, error
        self._forward_lines: dict[int, str] = {}

    def _location(self) -> str:
        if node := current_autograd_node():
            return f"in the backward pass of {self._forward_lines.get(sequence_number(node), node.name())}"
        if len(self._forward_lines) > _LINES_KEPT:
            self._forward_lines.clear()
        self._forward_lines.setdefault(last_sequence_number(), _C.user_line())
        return f"at {_C.user_line()}"

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass comes back with its plain tensors.
        kwargs, place = kwargs or {}, self._location()
        computes = isinstance(op, OpOverload) and not op.is_view and op.namespace != "c10d"
        is_defined = computes and "empty" not in base_name(op) and torch.Tag.inplace_view not in op.tags
        check = self._prepare(op, args, kwargs) if is_defined else None
        results = op(*args, **kwargs)
        if check and (fault := check(_outputs(op, args, kwargs, results))):
            raise self._error(f"{op} {fault}\n  {place}")
        return results


@contextlib.contextmanager
def _checking(prepare: Prepare, error: type[Exception]) -> Iterator[None]:
    startup.start()
    with modes.set_eager_mode(modes.EagerMode.DEBUG), _CheckingMode(prepare, error):
        yield


def _has_infinity(x: object) -> bool:
    if isinstance(x, Tensor):
        return x.layout == torch.strided and not x.is_meta and is_inexact(x) and bool(_as_doubles(x).isinf().any())
    return isinstance(x, float) and math.isinf(x)


def detect_nonfinite(infinity: bool = True) -> contextlib.AbstractContextManager[None]:
    """Runs the block in Debug mode, and raises `FloatingPointError` at the first op that gives a NaN.

    With `infinity`, it also stops at an op that makes one from finite arguments. So a mask of -inf passes.
    """

    def prepare(_op: OpOverload, args: Any, kwargs: Any) -> Check:
        may_be_infinite = not infinity or any(map(_has_infinity, tree_leaves((args, kwargs))))

        def check(results: Any) -> str:
            for result in (x for x in results if _is_on_device(x) and is_inexact(x)):
                values = _as_doubles(result)
                wrong = values.isnan() if may_be_infinite else ~values.isfinite()
                if wrong.any():
                    counts = f"{int(wrong.sum())} of {wrong.numel()} elements"
                    return f"gave {values[wrong][0].item()} in {counts}, first at {wrong.nonzero()[0].tolist()}"
            return ""

        return check

    return _checking(prepare, FloatingPointError)


def _magnitude(x: Tensor) -> float:
    return _as_doubles(x).nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def _difference(ours: Tensor, theirs: Tensor, tolerance: float | None, rounding: float) -> str:
    if ours.shape != theirs.shape:
        return f"gave the shape {list(ours.shape)}, and the CPU {list(theirs.shape)}"
    a, b, margin = ours.cpu(), theirs, 0.0
    if is_inexact(ours):
        a, b = _as_doubles(a), _as_doubles(b)
        share = _TOLERANCES[ours.itemsize // (1 + ours.is_complex())] if tolerance is None else tolerance
        margin = share * _magnitude(b) + rounding / a.numel() ** 0.5 * min(
            torch.finfo(ours.dtype).eps, _ACCUMULATOR_EPS
        )
    wrong = ~torch.isclose(a, b, 0, margin, equal_nan=True) if margin else (a != b) & ~(a.isnan() & b.isnan())
    if not wrong.any():
        return ""
    first = f"first at {wrong.nonzero()[0].tolist()}: {a[wrong][0].item()} against {b[wrong][0].item()}"
    return f"differs from the CPU in {int(wrong.sum())} of {wrong.numel()} elements, {first}"


@contextlib.contextmanager
def compare_with_cpu(tolerance: float | None = None) -> Iterator[set[str]]:
    """Runs the block in Debug mode, and raises `AssertionError` at the first op whose results differ from the CPU's.

    `tolerance` is a share of a result's largest magnitude; the default suits its dtype. The set that it gives fills
    with the ops that could not be compared: random ones, and those that the CPU lacks.
    """
    skipped: set[str] = set()

    def on_cpu(x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("cpu")
        return x.detach().to("cpu", copy=True) if isinstance(x, Tensor) and not x.is_meta else x

    def prepare(op: OpOverload, args: Any, kwargs: Any) -> Check | None:
        if not any(str(getattr(x, "device", x)).startswith("tpu") for x in tree_leaves((args, kwargs))):
            return None
        expected, rounding = None, 0.0
        if torch.Tag.nondeterministic_seeded not in op.tags and "c10d" not in op.namespace:
            args, kwargs = tree_map(on_cpu, (args, kwargs))
            # A sum that cancels is only as exact as its terms.
            terms = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.is_cpu and is_inexact(x)]
            rounding = max((_magnitude(x) * x.numel() ** 0.5 for x in terms if x.layout == torch.strided), default=0)
            with contextlib.suppress(RuntimeError, IndexError, ValueError):
                expected = _outputs(op, args, kwargs, op(*args, **kwargs))
        if expected is None:
            skipped.add(str(op))
            return None

        def check(results: Any) -> str:
            pairs = [(a, b) for a, b in zip(results, expected, strict=False) if _is_on_device(a) and b is not None]
            # Beside values, indices may break ties another way. Buffers that a kernel keeps for itself may be empty.
            pairs = [pair for pair in pairs if is_inexact(pair[0])] or pairs
            faults = (_difference(a, b, tolerance, rounding) for a, b in pairs if a.numel() and b.numel())
            return next(filter(None, faults), "")

        return check

    with _checking(prepare, AssertionError):
        yield skipped
