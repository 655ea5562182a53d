"""Every private part of PyTorch that the package uses, with its reason. The modules here have every patch to PyTorch.

A port to another version of PyTorch starts here. tests/torch_compat has a test for each name, and tests/test_imports.py
keeps such uses out of all other modules. Calling an ATen op is no private use, whatever its name.

`import torch` loads this module, even where the device stays out. So it imports nothing of ours, and whatever PyTorch
has not loaded by then, Dynamo above all, is imported by the function that needs it.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, fx

# The only type that `torch.profiler.profile` takes as its `experimental_config`.
from torch._C._profiler import _ExperimentalConfig

# PyTorch's decompositions by op, which cover most of the long tail.
from torch._decomp import decomposition_table as decomposition_table

# The types of the values in `torch.ops`.
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload

# The memory format that the CPU's kernels choose for a result.
from torch._prims_common import suggest_memory_format as suggest_memory_format

# Gives an ATen op a fake kernel that runs before its meta kernel. `torch.library.register_fake` would replace that.
from torch._subclasses.fake_impls import register_op_impl as register_op_impl

# The way to see each ATen op, and to tell a tensor that only wraps others.
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass

# Nested arguments must be flattened as PyTorch flattens them, with the containers that libraries have registered.
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

ProfilerConfig = _ExperimentalConfig

# ---- Registering the device ----


def privateuse1_name() -> str | None:
    """The name of the out-of-tree device, or None while no backend has registered one."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def privateuse1_device_type() -> int:
    """The number by which `torch.Stream` takes a device's type."""
    return torch._C._autograd.DeviceType.PrivateUse1.value


def register_device_module(module: ModuleType) -> None:
    """Makes `module` `torch.tpu`. PyTorch then looks in it for `_lazy_init`, `_is_in_bad_fork` and `_initialized`."""
    torch._register_device_module("tpu", module)


# ---- Ops and the dispatcher, which have no public introspection ----


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def base_name(op: OpOverload) -> str:
    """The op's name without its namespace or overload, such as "add_"."""
    return op._opname


def has_kernel(op: OpOverload, key: str | None = None) -> bool:
    """Whether the dispatcher has a kernel under `key`, or under any. Ops that only TorchScript knows have none."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return key is None or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


# ---- Autograd and function transforms ----


def current_autograd_node() -> Any:
    """The node whose backward function this thread is running, or None."""
    return torch._C._current_autograd_node()


def sequence_number(node: Any) -> int:
    """Autograd numbers its nodes as the forward pass makes them, which leads a backward op to its forward line."""
    return node._sequence_nr()


def last_sequence_number() -> int:
    """That of the newest autograd node of this thread."""
    return torch.autograd._get_sequence_nr() - 1


def are_functorch_transforms_active() -> bool:
    """Whether this runs under `torch.func.vmap`, `grad` or their like, for which our loops have no rules."""
    return torch._C._are_functorch_transforms_active()


def is_legacy_batched(x: Tensor) -> bool:
    """`torch.autograd.grad(is_grads_batched=True)` makes such tensors, with a vmap that is not functorch's."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def has_own_storage(x: Tensor) -> bool:
    """False for the wrappers that function transforms make, although their type is `Tensor`."""
    return torch._C._has_storage(x) and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def local_tensor(x: Any) -> Any:
    """This rank's shard of a DTensor, and anything else as it is. `to_local` would add an autograd node."""
    return getattr(x, "_local_tensor", x)


def running_modules() -> list[dict[str, Any]]:
    """The local variables (`self`, `args`, `kwargs`) of each `nn.Module` call on this thread's stack, innermost first.

    Global module hooks would tell as much, but they change the path that modules and Dynamo take. No other frame is
    asked for its variables: Python would keep a copy of them, which keeps tensors alive.
    """
    code, calls = torch.nn.Module._call_impl.__code__, []
    frame = sys._getframe().f_back
    while frame:
        if frame.f_code is code:
            calls.append(frame.f_locals)
        frame = frame.f_back
    return calls


# ---- Dynamo's decorators. The public ones import it, which takes seconds ----


def _never_compile(function: Callable[..., Any]) -> None:
    """Has Dynamo skip the frames of `function`, and those of all that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def hidden_from_dynamo(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a callback that the C++ core makes in the middle of an op, which Dynamo would otherwise try to compile."""

    def hidden(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return function(*args, **kwargs)

    _never_compile(hidden)
    return hidden


def causes_graph_break(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """As `torch.compiler.disable`: compiled code breaks its graph at each call, and runs `function` as it is."""
    _never_compile(function)
    vars(function)["_torchdynamo_disable"] = True
    return function


def assume_constant_result(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """As `torch.compiler.assume_constant_result`: `function` is called once, while compiling."""
    _never_compile(function)
    vars(function)["_dynamo_marked_constant"] = True
    return function


# ---- AOTAutograd, export and symbolic shapes, which a backend of torch.compile cannot do without ----

# Keys of `node.meta`, by which AOTAutograd and its partitioner talk.
META_RECOMPUTE = "recompute"  # A node's `CheckpointPolicy`.
META_OUTPUT_DESCRIPTIONS = "desc"  # On the output node, with an entry for each output.
META_SKIPS_VERSION_CHECK = "saved_tensor_with_no_vc_check"  # Such outputs must come after the other saved tensors.


def aot_autograd(**options: Any) -> Callable[..., Any]:
    """A backend that turns Dynamo's graph into functional ATen graphs, and hands those to the given compilers."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(**options)


def default_partition(joint: fx.GraphModule, *arguments: Any, **options: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Splits a joint graph into a forward and a backward one, saving what eager mode would save."""
    from torch._functorch.partitioners import default_partition

    return default_partition(joint, *arguments, **options)


def must_recompute(node: fx.Node) -> bool:
    """Whether activation checkpointing wants the node run again in the backward pass."""
    from torch._functorch.partitioners import must_recompute

    return must_recompute(node)


def is_backward_node(node: fx.Node) -> bool:
    """Whether a node of a joint graph was traced in the backward pass."""
    return node.meta.get("partitioner_tag") == "is_backward"


def mark_as_backward(node: fx.Node) -> None:
    node.meta["partitioner_tag"] = "is_backward"


def _forward_metadata() -> Any:
    context = torch._guards.TracingContext.try_get()
    return context.fw_metadata if context else None


def count_user_outputs() -> int | None:
    """How many outputs of the forward graph under compilation come before those that are only saved for backward."""
    metadata = _forward_metadata()
    return metadata.num_forward if metadata else None


def disable_donated_buffers() -> None:
    """AOTAutograd refuses `retain_graph` if the backward graph may overwrite saved tensors. This says that it won't."""
    if metadata := _forward_metadata():
        metadata.bw_donated_idxs = []


def boxed(function: Callable[[list[Any]], _Result]) -> Callable[[list[Any]], _Result]:
    """Has AOTAutograd pass its arguments as one list, which `function` can clear to free them."""
    vars(function)["_boxed_call"] = True
    return function


def flatten_export_arguments(program: Any, args: Any, kwargs: Any) -> Sequence[Any]:
    """The arguments in the order of an `ExportedProgram`'s user inputs, which puts keywords as they were at export."""
    return program._get_flat_args_with_check(args, kwargs)[0]


def optimization_hint(size: int | torch.SymInt) -> int:
    """A likely value of a symbolic size. Unlike `int(size)`, it adds no guard."""
    shapes: Any = importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if not hasattr(shapes, "optimization_hint"):  # It came with torch 2.12.
        return shapes.size_hint(size, fallback=8192)  # What later versions take for a size that depends on data.
    return shapes.optimization_hint(size)


def specialize(value: torch.SymInt | torch.SymFloat | torch.SymBool) -> int | float | bool:
    """A symbolic number as a Python one of its own kind. The graph is guarded on that value."""
    return value.node.pytype(value)


def dynamic_dims(fake: Tensor, limit: int) -> dict[int, int | None]:
    """Each dimension whose size is a symbol of its own, with the `max` that `mark_dynamic` gave it, up to `limit`."""
    sizes = enumerate(fake.shape)
    return {dim: _declared_max(n, limit) for dim, n in sizes if isinstance(n, torch.SymInt) and n.node.expr.is_Symbol}


def _declared_max(size: Any, limit: int) -> int | None:
    """The symbol's own range will not do, because guards narrow it to bounds that are still huge."""
    for tracked in size.node.shape_env.tracked_fakes or ():
        for dim, constraint in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", ())):
            marked = tracked.fake.size(dim)
            if hasattr(constraint, "vr") and isinstance(marked, torch.SymInt) and marked.node.expr == size.node.expr:
                return int(constraint.vr.upper) if constraint.vr.upper <= limit else None
    return None


def control_flow_ops() -> tuple[HigherOrderOperator, HigherOrderOperator, HigherOrderOperator]:
    """`cond`, `while_loop` and `scan`, as a graph's nodes name them. `scan` has no public module."""
    import torch._higher_order_ops.scan

    return torch.ops.higher_order.cond, torch.ops.higher_order.while_loop, torch.ops.higher_order.scan


# ---- What a kernel for flex_attention shares with PyTorch's own ----


def flex_has_blocks(key_block_size: int) -> bool:
    """Given no block mask, `flex_attention` makes one of a single huge block."""
    from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

    return key_block_size != _LARGE_SPARSE_BLOCK_SIZE


def flex_apply_mod(
    mod: Callable[..., Tensor], scores: Sequence[Tensor], indices: Sequence[Tensor], buffers: Sequence[Any]
) -> Tensor:
    """Maps a `score_mod`, or without `scores` a `mask_mod`, over the indices of batch, head, query and key."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    mapped = _vmap_for_bhqkv(mod, prefix=(0,) * len(scores), suffix=(None,) * len(buffers))
    with TransformGetItemToIndex():  # Or `buffer[index]` would read each index on the host.
        return mapped(*scores, *indices, *buffers)


def flex_permute_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` with its dimensions in memory in the order of `strides`, as the op's fake kernel promises."""
    from torch._higher_order_ops.flex_attention import _permute_strides

    return _permute_strides(x, strides)


# ---- torch.distributed ----


def fake_process_group(rank: int, size: int) -> Any:
    """A c10d backend that talks to nobody. The way through `init_process_group` needs `torch.testing._internal`."""
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)
