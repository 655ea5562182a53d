"""The long tail of ops, in terms of other ops: ours where we have one, and PyTorch's otherwise."""

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from torchtpu import _C
from torchtpu._decompositions import (  # noqa: F401  (each fills the table)
    copies,
    distances,
    distributions,
    dynamic,
    embedding_bag,
    grid_sample,
    layers,
    linalg,
    losses,
    order,
    pooling,
    recurrent,
    sparse,
    special,
    sync_batch_norm,
)
from torchtpu._decompositions.table import OURS
from torchtpu._frames import hidden_from_dynamo

# PyTorch's decomposition of each of these only calls the op again.
_UNUSABLE = {"igamma", "igammac", "special_bessel_j0", "special_bessel_j1"}


def _has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _needs_decomposition(op: OpOverload) -> bool:
    """Whether the op would otherwise end in a kernel that only the CPU has."""
    if op.namespace != "aten" or op.is_view or op._opname in _UNUSABLE or any(a.is_out for a in op._schema.arguments):
        return False
    if op._opname.endswith("_") or (_has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, "CPU")):
        return False
    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return any(_has_kernel(form, "CPU") and not _has_kernel(form, "PrivateUse1") for form in forms)


def register() -> None:
    theirs = {op: f for op, f in decomposition_table.items() if isinstance(op, OpOverload) and _needs_decomposition(op)}
    for op, function in (theirs | OURS).items():
        if torch._C._dispatch_has_kernel(op.name()):
            _C.register_decomposition(op._schema.name, op._schema.overload_name, hidden_from_dynamo(function))
