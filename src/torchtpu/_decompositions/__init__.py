"""The long tail of ops, in terms of other ops: ours where we have one, and PyTorch's otherwise."""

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
    sparse_products,
    special,
    sync_batch_norm,
)
from torchtpu._decompositions.table import OURS
from torchtpu._torch_compat import OpOverload, base_name, decomposition_table, has_kernel, hidden_from_dynamo, schema_of

# PyTorch's decomposition of each of these only calls the op again.
_UNUSABLE = {"igamma", "igammac", "special_bessel_j0", "special_bessel_j1"}
# That of this one gives the weights of the attention where the op gives their logsumexp.
_UNUSABLE |= {"_scaled_dot_product_flash_attention_for_cpu"}


def _needs_decomposition(op: OpOverload) -> bool:
    """Whether the op would otherwise end in a kernel that only the CPU has."""
    name, has_out = base_name(op), any(argument.is_out for argument in schema_of(op).arguments)
    if op.namespace != "aten" or op.is_view or name in _UNUSABLE or has_out:
        return False
    if name.endswith("_") or (has_kernel(op, "CompositeImplicitAutograd") and not has_kernel(op, "CPU")):
        return False
    overloads = (getattr(op.overloadpacket, overload) for overload in op.overloadpacket.overloads())
    return any(has_kernel(other, "CPU") and not has_kernel(other, "PrivateUse1") for other in overloads)


def register() -> None:
    _C.register_sparse_kernels({op.name(): hidden_from_dynamo(function) for op, function in sparse.KERNELS.items()})
    theirs = {op: f for op, f in decomposition_table.items() if isinstance(op, OpOverload) and _needs_decomposition(op)}
    for op, function in (theirs | OURS).items():
        if has_kernel(op):
            _C.register_decomposition(schema_of(op).name, schema_of(op).overload_name, hidden_from_dynamo(function))
