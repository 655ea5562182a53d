"""Patches that the device needs. Each replaces an attribute of PyTorch, where that has no hook."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from torchtpu._torch_compat import hidden_from_dynamo


def patch_inductor(backend_for: Callable[[fx.GraphModule], Callable[..., Any] | None]) -> None:
    """Plain `torch.compile` means Inductor, which cannot compile for the device. `backend_for` may give another."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    def choose(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        backend = backend_for(graph)
        return backend(graph, inputs) if backend else inductor(self, graph, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = choose  # type: ignore[method-assign, assignment]


def patch_graph_exit(on_error: Callable[[BaseException], None]) -> None:
    """`with graph:` ends its capture alike whether or not the block raised, which would leave half a step to replay."""
    if not hasattr(torch.accelerator, "Graph"):  # It came with torch 2.12.
        return
    original = torch.accelerator.Graph.__exit__

    @functools.wraps(original)
    def leave(self: torch.accelerator.Graph, *exception: Any) -> None:
        if exception and exception[1] is not None:
            on_error(exception[1])
        original(self, *exception)

    torch.accelerator.Graph.__exit__ = leave  # type: ignore[method-assign]


def patch_fork_rng() -> None:
    """Before 2.13 its default is CUDA, not the accelerator, so it would leave ours alone and pipelines would fail."""
    function: Any = vars(torch.random.fork_rng)["__wrapped__"]
    function.__defaults__ = tuple("tpu" if default == "cuda" else default for default in function.__defaults__)


def patch_tensor_printing() -> None:
    """Formatting a tensor runs a dozen ops. PyTorch moves it to the CPU first only for a fixed list of devices."""
    format_values = torch._tensor_str._tensor_str

    def format_on_the_host(self: Tensor, indent: int) -> str:
        is_plain = type(self) in (Tensor, torch.nn.Parameter)
        return format_values(self.cpu() if is_plain and self.device.type == "tpu" else self, indent)

    torch._tensor_str._tensor_str = hidden_from_dynamo(format_on_the_host)


def patch_adam(try_step: Callable[[tuple[Any, ...], dict[str, Any]], bool]) -> None:
    """Adam and AdamW let a device replace their step only under `fused=True`, which users would have to ask for.

    `try_step` gets the arguments of the functional `adam`, and tells whether it has taken the step.
    """
    module: Any = importlib.import_module("torch.optim.adam")  # `torch.optim` deletes its attribute of this name.
    original = module.adam

    @functools.wraps(original)
    def adam(*lists: Any, **options: Any) -> None:
        if torch.compiler.is_compiling() or not try_step(lists, options):
            original(*lists, **options)

    module.adam = adam


def patch_sgd(prepare: Callable[[tuple[Any, ...], dict[str, Any]], None]) -> None:
    """SGD's first step runs other ops than the rest, to make its momentum buffers. `prepare` can make them first."""
    module: Any = importlib.import_module("torch.optim.sgd")  # `torch.optim` deletes its attribute of this name.
    original = module.sgd

    @functools.wraps(original)
    def sgd(*lists: Any, **options: Any) -> None:
        if not torch.compiler.is_compiling():
            prepare(lists, options)
        original(*lists, **options)

    module.sgd = sgd


def patch_initial_gradients(adjust: Callable[[Any, Any, Any], Any]) -> None:
    """No hook sees the start of a backward pass.

    For each of its outputs, `adjust` gets the initial gradient, the output and the user's gradient or None, and gives
    the gradient to start from. It is not called for a nested pass, as checkpointing runs, which continues an outer one.
    """
    original = torch.autograd._make_grads

    @functools.wraps(original)
    def make_grads(outputs: Sequence[Any], grads: Sequence[Any], *rest: Any, **options: Any) -> tuple[Any, ...]:
        initial = original(outputs, grads, *rest, **options)
        if torch.compiler.is_compiling() or torch._C._current_graph_task_id() >= 0:
            return initial
        return tuple(map(adjust, initial, outputs, grads))

    torch.autograd._make_grads = make_grads


def patch_save(writing: Callable[[Callable[[Any], Any], Any], AbstractContextManager[Any]]) -> None:
    """`torch.save` truncates its file before it reads the tensors, and such a read may raise.

    `writing` gets a function that opens a target, and the target. Scripts may have imported `torch.save` by name, so
    it is the two functions by which that opens a file that are wrapped.
    """
    module: Any = torch.serialization
    open_zip, open_file = module._open_zipfile_writer, module._open_file_like

    def open_plain(target: Any, mode: str) -> Any:
        if mode != "wb" or not isinstance(target, str | os.PathLike):  # Loading and pickling come this way too.
            return open_file(target, mode)
        return writing(lambda name: open_file(name, mode), target)

    module._open_zipfile_writer = lambda target: writing(open_zip, target)
    module._open_file_like = open_plain


def patch_chrome_trace(after_export: Callable[[str], None]) -> None:
    """The profiler lets no device write a file of its own beside a trace. `after_export` gets the trace's path."""
    from torch.profiler.profiler import _KinetoProfile

    original = _KinetoProfile.export_chrome_trace

    @functools.wraps(original)
    def export_chrome_trace(self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        result = original(self, path, *args, **kwargs)
        after_export(path)
        return result

    _KinetoProfile.export_chrome_trace = export_chrome_trace  # type: ignore[method-assign]


def patch_process_groups(choose_backend: Callable[[str], str]) -> None:
    """Given no backend, PyTorch would use ours for tpu tensors alone, and call the group one of Gloo.

    `choose_backend` gets the name that was asked for, which is then "undefined", and gives the one to use.
    """
    dist: Any = torch.distributed
    original = dist.distributed_c10d._new_process_group_helper

    @functools.wraps(original)
    def make_group(size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **options: Any) -> Any:
        backend = choose_backend(backend)
        group, store = original(size, rank, ranks, backend, *rest, **options)
        # PyTorch finds no default in a list such as "cpu:gloo,tpu:tpu_dist" once any outside backend is registered.
        if isinstance(group, dist.ProcessGroup) and "gloo" in backend and group.name() == "undefined":
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        return group, store

    dist.distributed_c10d._new_process_group_helper = make_group


def patch_save_planner(default_planner: Any, check: Callable[[list[Any]], None]) -> None:
    """`torch.distributed.checkpoint` overwrites the last checkpoint as it reads. `check` gets a rank's values first."""
    planner = default_planner.DefaultSavePlanner
    original = planner.create_local_plan

    @functools.wraps(original)
    def create_local_plan(self: Any) -> Any:
        plan = original(self)
        # The plan that is returned has no items if it is the same as the last.
        check([self.lookup_object(item.index) for item in self.plan.items])
        return plan

    planner.create_local_plan = create_local_plan


def patch_flex_attention(module: Any, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
    """The `module` of `flex_attention` has a fixed list of devices, and only those have kernels and autocast rules."""
    from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

    keys: Any = torch._C.DispatchKey
    validate = module._validate_device

    def validate_others(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)

    def autocast(*arguments: Any) -> Any:
        cast = torch.amp.autocast_mode._cast(arguments[:3], "tpu", torch.get_autocast_dtype("tpu"))
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(keys.AutocastPrivateUse1)):
            return flex_attention(*cast, *arguments[3:])

    module._validate_device = validate_others
    if keys.PrivateUse1 not in flex_attention.py_kernels:
        flex_attention.py_impl(keys.PrivateUse1)(forward)
        flex_attention.py_impl(keys.AutocastPrivateUse1)(autocast)
        flex_attention_backward.py_impl(keys.PrivateUse1)(backward)
        flex_attention_backward.fallthrough(keys.AutocastPrivateUse1)


# ---- Patches that last only for a rehearsal ----

_Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@contextlib.contextmanager
def _wrapping(module_name: str, name: str, wrap: _Wrap) -> Iterator[None]:
    module = importlib.import_module(module_name)
    original = getattr(module, name)
    setattr(module, name, wrap(original))
    try:
        yield
    finally:
        setattr(module, name, original)


def patched_rendezvous(rendezvous: Callable[..., Any]) -> AbstractContextManager[None]:
    """`init_process_group` would wait for the other ranks, and the handler of a URL's scheme cannot be replaced."""
    return _wrapping("torch.distributed.distributed_c10d", "rendezvous", lambda _: rendezvous)


def patched_zip_writer(wrap: _Wrap) -> AbstractContextManager[None]:
    """`torch.save` opens its archive in C++, where a guard on Python's `open` does not see it."""
    return _wrapping("torch.serialization", "_open_zipfile_writer", wrap)


def patched_sharded_save(should_skip: Callable[[Any], bool]) -> AbstractContextManager[None]:
    """`torch.distributed.checkpoint.save` raises if other ranks' shards are missing. `should_skip` gets its writer."""
    from torch.distributed.checkpoint import Metadata

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def save(state_dict: Any, storage_writer: Any, *args: Any, **kwargs: Any) -> Any:
            if should_skip(storage_writer):
                return Metadata({})
            return original(state_dict, storage_writer, *args, **kwargs)

        return save

    return _wrapping("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict", wrap)
