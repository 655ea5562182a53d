"""Each patch reaches what it is meant to. tests/translation shows them at work together, in a process of their own."""

import io
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import torch._dynamo.symbolic_convert
from helpers import run_python
from patching import restoring
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import distributed_c10d as c10d
from torch.profiler.profiler import _KinetoProfile
from torch.utils import cpp_extension

from torchtpu._torch_compat import translation


def test_an_attribute_depends_on_its_caller_in_compiled_code_too():
    module = types.ModuleType("varied")
    module.value = 1
    translation.vary_by_caller(
        module, "value", {"other": 1, "ask": 2}, lambda x: "ask" if x.co_name == "ask" else "other"
    )

    def ask(x):
        return x + module.value

    assert (module.value, ask(0), vars(module)["value"]) == (1, 2, 1)
    assert torch.compile(ask, backend="eager")(torch.zeros(())).item() == 1
    dynamo = sys.modules[translation.DYNAMO_TRANSLATOR]
    with restoring(dynamo.InstructionTranslatorBase, "_load_attr", "call_function", "_convert_value"):
        translation.patch_dynamo(dynamo, lambda _: False)
        translation.forget_compiled_code()
        assert torch.compile(ask, backend="eager", fullgraph=True)(torch.zeros(())).item() == 2


def test_devices_and_the_tensor_constructor_can_be_patched():
    script = """
        import pytest, torch
        from torchtpu import _C
        from torchtpu._torch_compat import translation
        with pytest.raises(TypeError, match="immutable"):
            torch.device.type = None
        sees_cuda: translation.SeesCuda = lambda code: code.co_name == "<lambda>"
        translation.patch_device_names(sees_cuda, _C.set_type_attribute)
        device = torch.device("tpu:0")
        assert (device.type, str(device)) == ("tpu", "tpu:0")
        assert (lambda: (device.type, str(device)))() == ("cuda", "cuda:0")
        with torch.device("meta"):
            assert torch.Tensor([1]).is_cpu
        translation.patch_tensor_constructor(lambda x: x + 1)
        assert torch.Tensor([1]).item() == 2 and torch.Tensor(torch.ones(1)).item() == 1
        assert torch.compile(torch.neg, backend="eager")(torch.Tensor([1])).item() == -2
    """
    run_python(script)


def test_functions_are_replaced_and_their_arguments_edited():
    owner = types.SimpleNamespace(f=lambda a, b=2, *rest, c=3: (a, b, rest, c))
    translation.translate_arguments(owner, "f", lambda arguments: arguments.update(b=-arguments["b"]))
    translation.replace(owner, "f", lambda original: lambda *args, **kwargs: [*original(*args, **kwargs)])
    assert (owner.f(1), owner.f(1, 5, 6, c=7)) == ([1, -2, (), 3], [1, -5, (6,), 7])


def test_traced_tensors_have_a_cuda_method_of_their_own():
    assert "cuda" in vars(FunctionalTensor)
    with restoring(torch.Tensor, "cuda"), restoring(FunctionalTensor, "cuda"):
        translation.patch_cuda_method(lambda x: x + 1)
        assert torch.zeros(()).cuda().item() == FunctionalTensor.cuda(0) == 1


def test_a_custom_functions_inputs_are_cast_by_their_devices_name():
    module, x = torch.amp.autocast_mode, torch.ones(1, device="tpu")
    assert module._cast(x, "cuda", torch.bfloat16) is x
    with restoring(module, "_cast"):
        translation.patch_autocast_inputs()
        assert module._cast([x], "cuda", torch.bfloat16)[0].dtype == torch.bfloat16


def test_each_load_passes_its_location_through_one_function():
    torch.save(torch.ones(1), file := io.BytesIO())
    with restoring(torch.serialization, "_get_restore_location"):
        translation.patch_map_location({"there": "meta"}.get)
        assert torch.load(io.BytesIO(file.getvalue()), "there").is_meta


def test_the_profiler_and_the_compiler_take_what_is_translated():
    with restoring(_KinetoProfile, "__init__", "toggle_collection_dynamic"):
        translation.patch_profiler_activities(lambda x: x.update(activities=[torch.profiler.ProfilerActivity.CPU]))
        assert torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]).use_device is None
    with restoring(torch._TorchCompileWrapper, "__init__"):
        translation.patch_compile_backend(lambda arguments: arguments.update(backend="eager"))
        assert torch.compile(lambda x: x + 1, backend="no such backend")(torch.ones(())).item() == 2


def test_nccls_timeout_is_looked_up_without_a_warning():
    with restoring(c10d, "_get_default_timeout"), warnings.catch_warnings(action="error"):
        translation.patch_default_timeout()
        assert c10d._get_default_timeout("nccl") == torch.distributed.default_pg_timeout


def test_a_group_of_gloo_gets_other_backends_and_keeps_its_name(one_rank):
    with restoring(c10d, "_new_process_group_helper"):
        translation.patch_gloo_groups("cpu:gloo,tpu:tpu_dist")
        group = torch.distributed.new_group()
    torch.distributed.all_reduce(x := torch.ones(1, device="tpu"), group=group)
    assert torch.distributed.get_backend(group) == "gloo" and x.item() == 1


def test_a_custom_ops_device_becomes_a_key_in_one_function():
    with mock.patch.object(torch._C, "_dispatch_key_for_device", lambda _: "Meta"):
        translation.patch_kernel_keys(iter([True, False]).__next__)
        op = torch.library.custom_op("translated::op", lambda x: x, mutates_args=(), schema="(Tensor x) -> Tensor")
        assert [torch._C._dispatch_key_for_device("cuda") for _ in range(2)] == ["Meta", "CUDA"]
    with mock.patch.object(torch._C, "_dispatch_key_for_device", return_value="XLA") as key_for:
        op.register_kernel("cuda", lambda x: x)
    key_for.assert_called_with("cuda")


def test_both_kinds_of_extension_are_built_by_one_function(tmp_path):
    def check(arguments):
        raise LookupError(arguments["name"], arguments["with_cuda"], len(arguments["sources"]))

    with restoring(cpp_extension, "_jit_compile"):
        translation.patch_extension_builds(cpp_extension, check)
        with pytest.raises(LookupError, match="'files', None, 1"):
            cpp_extension.load("files", ["a.cu"], build_directory=str(tmp_path))
        with pytest.raises(LookupError, match="'text', None, 2"):
            cpp_extension.load_inline("text", "", cuda_sources="kernel", build_directory=str(tmp_path))
