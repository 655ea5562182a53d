"""The private parts of PyTorch still are as torchtpu._torch_compat takes them to be."""

import importlib
import inspect
from pathlib import Path
from unittest import mock

import torch
import torch._inductor.exc
from helpers import run_python
from patching import parameters_of
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.testing._internal.two_tensor import TwoTensor

from torchtpu import _autoload
from torchtpu import _torch_compat as compat

aten = torch.ops.aten


def graphs_of(function, *inputs, **options):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph, **options)(*inputs)
    return graphs


def test_ops_can_be_inspected():
    assert isinstance(aten.add_.Tensor, compat.OpOverload)
    assert compat.base_name(aten.add_.Tensor) == "add_"
    schema = compat.schema_of(aten.add.out)
    assert (schema.name, schema.overload_name, schema.is_mutable) == ("aten::add", "out", True)
    assert [(x.name, x.is_out, x.is_write) for x in schema.arguments[::3]] == [
        ("self", False, False),
        ("out", True, True),
    ]
    assert compat.has_kernel(aten.mm.default, "CPU") and not compat.has_kernel(aten.linear.default, "CPU")
    assert compat.has_kernel(aten.add.Tensor) and not compat.has_kernel(aten.add.int)


def test_the_decompositions_are_a_table_by_overload():
    x = torch.randn(4)
    torch.testing.assert_close(compat.decomposition_table[aten.hardswish.default](x), nn.functional.hardswish(x))


def test_the_suggested_memory_format_follows_the_strides():
    x = torch.empty(2, 3, 4, 5)
    assert compat.suggest_memory_format(x) == torch.contiguous_format
    assert compat.suggest_memory_format(x.to(memory_format=torch.channels_last)) == torch.channels_last


def test_a_fake_kernel_comes_before_the_meta_kernel_and_may_decline():
    with torch.library._scoped_library("test_compat", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", lambda x: x.new_empty(1), "Meta")
        op = torch.ops.test_compat.op.default
        compat.register_op_impl(op)(lambda _mode, _op, x: x.new_empty(2) if x.dim() else NotImplemented)
        with torch._subclasses.FakeTensorMode():
            assert (len(op(torch.empty(5))), len(op(torch.empty(())))) == (2, 1)


def test_a_dispatch_mode_sees_ops_and_wrappers_are_told_apart():
    class Mode(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args)

    x, seen = torch.ones(1), []
    with Mode():
        x.neg()
    assert seen == [aten.neg.default]
    assert compat.TorchDispatchMode.supports_higher_order_operators is False
    assert compat.is_traceable_wrapper_subclass(TwoTensor(x, x)) and not compat.is_traceable_wrapper_subclass(x)


def test_trees_are_flattened_and_mapped():
    tree = ([1, None], {"a": "b"})
    assert compat.tree_leaves(tree) == [1, None, "b"]
    assert compat.tree_map(str, tree) == (["1", "None"], {"a": "b"})
    assert compat.tree_map_only(int, float, tree) == ([1.0, None], {"a": "b"})


def test_an_autoload_is_told_from_a_users_import():
    assert not _autoload._is_autoloading()
    entry = mock.Mock(load=lambda: lambda: seen.append(_autoload._is_autoloading()))
    seen = []
    with mock.patch("importlib.metadata.entry_points", return_value=[entry]):
        torch._import_device_backends()
    assert seen == [True]


def test_the_device_is_registered_in_the_free_slot():
    script = f"""
        import runpy, types, torch
        compat = types.SimpleNamespace(**runpy.run_path({compat.__file__!r}))
        assert compat.privateuse1_name() is None
        torch.utils.rename_privateuse1_backend("tpu")
        module = types.ModuleType("ours")
        compat.register_device_module(module)
        assert compat.privateuse1_name() == "tpu" and torch.tpu is module
    """
    run_python(script, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert torch.accelerator.current_stream().device_type == compat.privateuse1_device_type()


def test_pytorch_asks_the_devices_module_for_its_private_names():
    run_python("import torch; torch.empty(1, device='tpu'); assert torch.tpu.is_initialized()")  # By `_lazy_init`.
    with mock.patch.object(torch.tpu, "_is_in_bad_fork", return_value=False) as asked:
        torch.manual_seed(0)
    assert asked.called
    assert '"_initialized"' in inspect.getsource(torch.utils.checkpoint)


def test_a_backward_node_has_the_number_that_its_forward_op_was_given():
    y, seen = torch.ones(1, requires_grad=True).exp(), []
    number = compat.last_sequence_number()
    y.grad_fn.register_hook(lambda *_: seen.append(compat.sequence_number(compat.current_autograd_node())))
    y.backward()
    assert seen == [number] and compat.current_autograd_node() is None


def test_function_transforms_are_noticed():
    seen = []

    def note(x):
        seen.append((compat.are_functorch_transforms_active(), compat.is_legacy_batched(x), compat.has_own_storage(x)))
        return x

    x = note(torch.ones(2, requires_grad=True))
    torch.func.vmap(note)(x)
    y = x * 2
    y.register_hook(note)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen[:2] == [(False, False, True), (True, False, False)] and seen[2][:2] == (False, True)


def test_running_modules_are_found_with_their_arguments():
    class Inner(nn.Module):
        def forward(self, x):
            return [(call["self"], call["args"], call["kwargs"]) for call in compat.running_modules()]

    outer = nn.Sequential(Inner())
    assert outer(1) == [(outer[0], (1,), {}), (outer, (1,), {})]


def test_dynamo_skips_what_is_hidden_and_all_that_it_calls():
    def callee(x):
        return x + 1

    def call_from_c(function, x):
        return next(map(function, [x]))

    # Dynamo skips this frame alone, as it does not see those of the C++ core, and compiles those that it calls.
    caller = torch.compiler.disable(call_from_c, recursive=False)
    assert len(graphs_of(lambda x: caller(callee, x), torch.ones(1))) == 1
    torch.compiler.reset()
    hidden = compat.hidden_from_dynamo(callee)
    assert graphs_of(lambda x: caller(hidden, x), torch.ones(1)) == []


def test_dynamo_honours_our_marks():
    @compat.causes_graph_break
    def breaking(x):
        return x + 1

    @compat.assume_constant_result
    def constant():
        return len(Path(__file__).read_text())  # Dynamo could not trace this.

    assert len(graphs_of(lambda x: breaking(x.sin()).cos(), torch.ones(1))) == 2
    assert len(graphs_of(lambda x: x * constant(), torch.ones(1), fullgraph=True)) == 1


def test_aot_autograd_gives_a_backend_what_it_needs():
    seen = {}

    def partition(joint, *arguments, **options):
        nodes = [node for node in joint.graph.nodes if node.op == "call_function"]
        seen["backward"] = {node.target for node in nodes if compat.is_backward_node(node)}
        seen["recomputed"] = {node.target for node in nodes if compat.must_recompute(node)}
        assert all(compat.META_RECOMPUTE in node.meta for node in nodes if compat.must_recompute(node))
        forward, backward = compat.default_partition(joint, *arguments, **options)
        output = forward.graph.output_node()
        assert len(output.meta[compat.META_OUTPUT_DESCRIPTIONS]) == len(output.args[0]) > options["num_fwd_outputs"]
        return forward, backward

    def compile_forward(graph, _inputs):
        seen["outputs"] = compat.count_user_outputs()
        compat.disable_donated_buffers()
        return compat.boxed(lambda arguments: graph(*arguments))

    def compile_backward(graph, _inputs):
        return compat.boxed(lambda arguments: graph(*arguments))

    def function(x):
        return torch.utils.checkpoint.checkpoint(torch.tanh, x.exp(), use_reentrant=False).sin().sum()

    backend = compat.aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward, partition_fn=partition)
    compiled, x = torch.compile(function, backend=backend), torch.ones(2, requires_grad=True)
    compiled(x).backward()
    compiled(x).backward(retain_graph=True)  # With donated buffers it would be refused.
    assert seen["outputs"] == 1 and compat.count_user_outputs() is None
    assert aten.tanh.default in seen["recomputed"] and aten.exp.default not in seen["recomputed"]
    assert aten.cos.default in seen["backward"] and aten.sin.default not in seen["backward"]


def test_the_partitioner_reads_the_marks_that_we_read_and_write():
    partitioners = importlib.import_module("torch._functorch.partitioners")
    node = torch.fx.Graph().placeholder("x")
    compat.mark_as_backward(node)
    assert partitioners._has_tag_is_backward(node)
    assert f'"{compat.META_SKIPS_VERSION_CHECK}"' in inspect.getsource(partitioners)


def test_symbolic_sizes_give_their_hints_bounds_and_values():
    x, seen = torch.ones(5, 6, 7), []
    torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
    torch._dynamo.mark_dynamic(x, 1)
    torch._dynamo.maybe_mark_dynamic(x, 2)

    def backend(graph, _inputs):
        fake = graph.graph.find_nodes(op="placeholder")[-1].meta["example_value"]
        seen.extend([compat.dynamic_dims(fake, 64), compat.dynamic_dims(fake, 63)[0]])
        seen.extend([compat.optimization_hint(fake.size(1)), compat.specialize(fake.size(2))])
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(x)
    assert seen == [{0: 64, 1: None, 2: None}, None, 6, 7] and type(seen[-1]) is int


def test_export_orders_keywords_as_they_were_exported():
    class Model(nn.Module):
        def forward(self, *, a, b):
            return a - b

    a, b = torch.ones(1), torch.zeros(1)
    program = torch.export.export(Model(), (), {"a": a, "b": b})
    assert list(compat.flatten_export_arguments(program, (), {"b": b, "a": a})) == [a, b]


def test_the_control_flow_ops_take_the_arguments_that_we_lower():
    assert all(isinstance(op, compat.HigherOrderOperator) for op in compat.control_flow_ops())
    assert [parameters_of(op.__call__)[:4] for op in compat.control_flow_ops()] == [
        ["pred", "true_fn", "false_fn", "operands"],
        ["cond_fn", "body_fn", "carried_inputs", "additional_inputs"],
        ["combine_fn", "init", "xs", "additional_inputs"],
    ]


def test_the_helpers_of_flex_attention():
    x = torch.empty(1, 1, 8, 4)
    assert not compat.flex_has_blocks(flex._create_empty_block_mask(x, x).BLOCK_SIZE[1]) and compat.flex_has_blocks(128)
    indices, bias = [torch.arange(n) for n in (1, 2, 3, 4)], torch.arange(4.0)
    scores = compat.flex_apply_mod(lambda s, b, h, q, k, x: s + x[k], [torch.zeros(1, 2, 3, 4)], indices, [bias])
    assert scores.equal(bias.expand(1, 2, 3, 4))
    assert compat.flex_apply_mod(lambda b, h, q, k: q >= k, [], indices, [])[0, 0].equal(torch.ones(3, 4).tril().bool())
    assert compat.flex_permute_strides(scores, (24, 4, 8, 1)).stride() == (24, 4, 8, 1)


def test_a_dtensor_gives_its_shard(one_rank):
    from torch.distributed.tensor import DTensor, init_device_mesh

    x = torch.ones(2)
    shard = compat.local_tensor(DTensor.from_local(x, init_device_mesh("cpu", (1,))))
    assert type(shard) is torch.Tensor and shard.data_ptr() == x.data_ptr() and compat.local_tensor(x) is x


def test_a_fake_process_group_waits_for_nobody():
    group = compat.fake_process_group(1, 8)
    group.allreduce([torch.ones(1)]).wait()
    assert (group.rank(), group.size()) == (1, 8)


def test_the_profiler_takes_a_subclass_of_its_config():
    with torch.profiler.profile(experimental_config=type("Ours", (compat.ProfilerConfig,), {})()) as profile:
        torch.ones(1).sin()
    assert "aten::sin" in {event.name for event in profile.events()}
