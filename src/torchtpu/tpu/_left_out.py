"""The public names of Google's torch_tpu that this package lacks, with what to do without each."""

from collections.abc import Callable
from typing import NoReturn

_LAYOUTS = "the compiler chooses each layout, so leave the call out"
_WINDOWS = "there are no one-sided windows to tune; use torch.tpu.ops.send and recv"
_TABLES = "use nn.Embedding or nn.EmbeddingBag with sparse=True, which run on the SparseCore where it suits them"
_SPARSE_OPS = (
    "dense_matmul dense_matmul_activation_unstack dense_matmul_grad_with_adagrad dense_matmul_grad_with_adam "
    "dense_matmul_grad_with_sgd dense_matmul_gradient_stack gather gather_backward iota map_row"
)

ADVICE = {
    "torch.tpu.LayoutContext": _LAYOUTS,
    "torch.tpu.TpuLayout": _LAYOUTS,
    "torch.tpu.get_device_layout_if_materialized": _LAYOUTS,
    "torch.tpu.compiler": "give the compiler's options to the whole process, in LIBTPU_INIT_ARGS or XLA_FLAGS",
    "torch.tpu.optimizers": "use torch.optim, whose step is one program with the forward and backward passes",
    "torch.tpu.distributed.window_num_stripes": _WINDOWS,
    "torch.tpu.distributed.window_stripe_chunk_mb": _WINDOWS,
    "torch.tpu.pallas.get_pallas_mesh": "a kernel runs on one device; use torch.distributed between kernels",
    "torch.tpu.pallas.verifier": "use JAX's TPU interpreter, with pltpu.InterpretParams(detect_races=True)",
    **{f"torch.tpu.ops.sparse_{name}": _TABLES for name in _SPARSE_OPS.split()},
}


def refusal(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module of that public name."""

    def refuse(name: str) -> NoReturn:
        advice = ADVICE.get(f"{module}.{name}")
        why = f", which is in Google's torch_tpu and left out of torchtpu: {advice}" if advice else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}{why}")

    return refuse
