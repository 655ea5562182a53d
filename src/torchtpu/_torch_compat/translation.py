"""The patches by which CUDA comes to mean the device. None is made unless the user asks for it.

Those that are called in the middle of compiled code are hidden from Dynamo, which would try to compile them.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor

from torchtpu._torch_compat import _never_compile

# Tells, of the code that asks a question of a tpu tensor or device, whether the answer is CUDA's.
SeesCuda = Callable[[CodeType], bool]

# ---- Attributes of modules that depend on who looks them up ----


class _ByCaller:
    """Leaves the module's own value where it is, since PyTorch knows its functions by identity.

    Each caller's value is a plain attribute under another name, which Dynamo can guard on whatever frame is running.
    """

    def __init__(self, name: str, values: Mapping[str, Any], caller_of: Callable[[CodeType], str]) -> None:
        self.name, self.values, self.caller_of = name, values, caller_of

    def alias(self, code: CodeType) -> str:
        return f"_{self.name}_for_{self.caller_of(code)}"

    def __get__(self, module: ModuleType | None, _owner: type) -> Any:
        return self if module is None else getattr(module, self.alias(sys._getframe(1).f_code))

    def __set__(self, module: ModuleType, assigned: Any) -> None:
        """What a program assigns holds for all callers, until it puts back what any of them saw."""
        is_restored = any(assigned is value for value in self.values.values())
        for caller, value in self.values.items():
            seen = value if is_restored else assigned
            setattr(
                type(module), f"_{self.name}_for_{caller}", seen if isinstance(seen, property) else staticmethod(seen)
            )


_never_compile(_ByCaller.__get__)


def vary_by_caller(
    module: ModuleType, name: str, values: Mapping[str, Any], caller_of: Callable[[CodeType], str]
) -> None:
    """Has `module.name` give the value for the caller that `caller_of` names. A value may be a `property`."""
    kind = type(module)
    if "_varies_by_caller" not in vars(kind):
        module.__class__ = type(kind.__name__, (kind,), {"_varies_by_caller": True})
    setattr(type(module), name, _ByCaller(name, values, caller_of))
    setattr(module, name, next(iter(values.values())))


# ---- What tensors and devices say of themselves ----


def patch_device_names(sees_cuda: SeesCuda, set_attribute: Callable[[type, str, Any], None]) -> None:
    """`device.type`, `str(device)`, `repr(device)` and `x.is_cuda`. Python's `setattr` refuses `torch.device`."""

    def spelled(original: Callable[[torch.device], str]) -> Callable[[torch.device], str]:
        def spell(self: torch.device) -> str:
            text = original(self)
            return text.replace("tpu", "cuda") if "tpu" in text and sees_cuda(sys._getframe(1).f_code) else text

        _never_compile(spell)
        return spell

    def is_cuda(self: Tensor) -> bool:
        return is_really_cuda(self) or (self.device.type == "tpu" and sees_cuda(sys._getframe(1).f_code))

    _never_compile(is_cuda)
    own, is_really_cuda = vars(torch.device), vars(torch._C.TensorBase)["is_cuda"].__get__
    set_attribute(torch.device, "type", property(spelled(own["type"].__get__)))
    for name in ("__str__", "__repr__"):
        set_attribute(torch.device, name, spelled(own[name]))
    Tensor.is_cuda = property(is_cuda)  # type: ignore[assignment]


DYNAMO_TRANSLATOR = "torch._dynamo.symbolic_convert"


def patch_dynamo(module: Any, sees_cuda: SeesCuda) -> None:
    """Dynamo looks attributes up from its own frames, so compiled code would take other branches than eager code.

    `module` is the one that `DYNAMO_TRANSLATOR` names.
    """
    from torch._dynamo import variables

    translator, constant = module.InstructionTranslatorBase, variables.ConstantVariable.create
    load, call, convert = translator._load_attr, translator.call_function, translator._convert_value
    builtins = getattr(variables.builtin, "BaseBuiltinVariable", variables.BuiltinVariable)  # From torch 2.12 on.

    def is_device(variable: Any) -> bool:
        return isinstance(variable, variables.ConstantVariable) and isinstance(variable.value, torch.device)

    def spelled(self: Any, text: str) -> Any:
        """Even the true name is given from here, since Dynamo cannot trace a look at the caller's frame."""
        return constant(text.replace("tpu", "cuda") if "tpu" in text and sees_cuda(self.f_code) else text)

    def answer(self: Any, owner: Any, name: str) -> Any:
        """What the code that is being traced would get for the attribute, or None to leave that to Dynamo."""
        if name == "type" and is_device(owner):
            return spelled(self, owner.value.type)
        if name == "is_cuda" and isinstance(owner, variables.TensorVariable) and owner.device is not None:
            return constant(spelled(self, owner.device.type).value == "cuda")
        found = vars(type(owner.value)).get(name) if isinstance(owner, variables.PythonModuleVariable) else None
        if not isinstance(found, _ByCaller):
            return None
        self.push(owner)
        load(self, found.alias(self.f_code))
        return self.pop()

    def load_attr(self: Any, name: str) -> None:
        if (result := answer(self, self.stack[-1], name)) is None:
            return load(self, name)
        self.stack[-1] = result

    def call_function(self: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        builtin = function.as_python_constant() if isinstance(function, builtins) else None
        result = None
        if builtin is getattr and args[1:] and isinstance(args[1], variables.ConstantVariable):
            result = answer(self, args[0], args[1].value)
        elif builtin in (str, repr, format) and len(args) == 1 and is_device(args[0]):
            result = spelled(self, builtin(args[0].value))
        return call(self, function, args, kwargs) if result is None else self.push(result)

    def convert_value(self: Any, value: Any, conversion: int) -> Any:
        """For a field of an f-string. The conversions above 1 are `!r` and `!a`."""
        if is_device(value):
            return spelled(self, (repr if conversion > 1 else str)(value.value))
        return convert(self, value, conversion)

    translator._load_attr, translator.call_function, translator._convert_value = load_attr, call_function, convert_value


def forget_compiled_code() -> None:
    """What Dynamo has compiled has the old answers built in, with no guard on them."""
    if DYNAMO_TRANSLATOR in sys.modules:
        torch.compiler.reset()


# ---- Requests that name CUDA without making a `torch.device` of it ----


def replace(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Replaces a function or method by `wrap(original)`, for all callers."""
    original = getattr(owner, name)
    replacement = wrap(original)
    _never_compile(replacement)
    setattr(owner, name, functools.wraps(original)(replacement))


def translate_arguments(owner: Any, name: str, translate: Callable[[dict[str, Any]], None]) -> None:
    """Has `translate` edit the arguments of each call, which it gets by name and with their defaults."""
    signature = inspect.signature(getattr(owner, name))

    def wrap(original: Any) -> Callable[..., Any]:
        def translated(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            translate(bound.arguments)
            return original(*bound.args, **bound.kwargs)

        return translated

    replace(owner, name, wrap)


def patch_cuda_method(cuda: Callable[..., Tensor]) -> None:
    """`Tensor.cuda`. The tensors with which AOTAutograd traces have a method of their own."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    replace(Tensor, "cuda", lambda _: cuda)
    FunctionalTensor.cuda = cuda  # type: ignore[method-assign]


def patch_tensor_constructor(place: Callable[[Tensor], Tensor]) -> None:
    """`torch.Tensor(...)` follows the default tensor type, but not the default device. `place` gets what it makes."""
    import torch._dynamo  # As it loads, it insists on PyTorch's own constructor.

    def new(cls: type[Tensor], *args: Any, **kwargs: Any) -> Tensor:
        made = torch._C.TensorBase.__new__(cls, *args, **kwargs)
        is_plain = cls is Tensor and "device" not in kwargs and not (args and isinstance(args[0], Tensor))
        return place(made) if is_plain else made

    _never_compile(new)
    Tensor.__new__ = staticmethod(new)  # type: ignore[method-assign, assignment]


def patch_autocast_inputs() -> None:
    """`custom_fwd(device_type="cuda", cast_inputs=...)` compares that name with each input's, and would cast none."""
    module: Any = torch.amp.autocast_mode
    cast = module._cast

    def cast_ours(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return cast(value, "tpu" if device_type == "cuda" else device_type, dtype)

    module._cast = cast_ours


def patch_map_location(translate: Callable[[Any], Any]) -> None:
    """`translate` gets the `map_location` of each `torch.load`, which scripts may have imported by name."""
    replace(torch.serialization, "_get_restore_location", lambda original: lambda given: original(translate(given)))


def patch_profiler_activities(translate: Callable[[dict[str, Any]], None]) -> None:
    """`translate` edits the arguments of both methods of `torch.profiler.profile` that take `activities`."""
    from torch.profiler.profiler import _KinetoProfile

    for name in ("__init__", "toggle_collection_dynamic"):
        translate_arguments(_KinetoProfile, name, translate)


def patch_compile_backend(translate: Callable[[dict[str, Any]], None]) -> None:
    """`translate` edits the `backend` of each `torch.compile`, unless that is Inductor."""
    translate_arguments(torch._TorchCompileWrapper, "__init__", translate)


def patch_default_timeout() -> None:
    """A process group's timeout is chosen before its backend is made, with a warning if that is a missing NCCL."""
    c10d: Any = torch.distributed.distributed_c10d
    replace(c10d, "_get_default_timeout", lambda original: lambda name: original("gloo" if name == "nccl" else name))


def patch_gloo_groups(backends: str) -> None:
    """Makes a group of "gloo" from those `backends`. It keeps its name, on which `monitored_barrier` insists."""
    c10d: Any = torch.distributed.distributed_c10d

    def wrap(original: Any) -> Callable[..., Any]:
        def make_group(size: int, rank: int, ranks: list[int], name: str, *rest: Any, **options: Any) -> Any:
            group, store = original(size, rank, ranks, backends if name == "gloo" else name, *rest, **options)
            if name == "gloo" and group in c10d._world.pg_map:
                c10d._world.pg_map[group] = name, store
            return group, store

        return make_group

    replace(c10d, "_new_process_group_helper", wrap)


def patch_kernel_keys(is_wanted: Callable[[], bool]) -> None:
    """Keeps a kernel that is registered for "cuda" from becoming the device's, unless `is_wanted` says so."""

    def wrap(key_for: Any) -> Callable[[str], str]:
        return lambda name: "CUDA" if name == "cuda" and not is_wanted() else key_for(name)

    replace(torch._C, "_dispatch_key_for_device", wrap)


def patch_extension_builds(module: Any, check: Callable[[dict[str, Any]], None]) -> None:
    """`check` gets the `sources` and `with_cuda` of each build by `module`, which is `torch.utils.cpp_extension`."""
    translate_arguments(module, "_jit_compile", check)
