"""What scripts for CUDA do. test_run.py runs this file under `torchtpu run`, which makes it such a script."""

import contextlib
import copy
import io
import os
import pickle
import site
import textwrap
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_close, counting
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch_features import needs_graphs

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "error:.*(cuda|CUDA|nccl):UserWarning")


def in_library(source):
    """Gives the names that `source` defines, as an installed library's code."""
    names = {"torch": torch}
    exec(compile(textwrap.dedent(source), os.path.join(site.getsitepackages()[0], "library.py"), "exec"), names)
    return names


def devices_of(*tensors):
    return {x.is_tpu for x in tensors}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


# ---- Devices ----


@pytest.mark.parametrize("device", ["cuda", "cuda:0", torch.device("cuda"), torch.device("cuda", 0), 0], ids=repr)
def test_each_spelling_of_the_device_is_taken_everywhere(device):
    x = torch.ones(2, 2)
    made = [
        torch.zeros(2, device=device),
        torch.tensor([1.0], device=device),
        torch.as_tensor(np.ones(2), dtype=torch.float32, device=device),
        torch.arange(3, device=device),
        torch.randn(2, device=device, generator=torch.Generator(device).manual_seed(1)),
        torch.ones_like(x, device=device),
        x.new_zeros(1, device=device),
        x.to(device),
        x.to(device=device, dtype=torch.bfloat16, non_blocking=True),
        x.pin_memory().cuda(device, non_blocking=True),
        nn.Linear(2, 2, device=device).weight,
        nn.Linear(2, 2).to(device).weight,
        nn.Linear(2, 2).cuda(device).weight,
        nn.Linear(2, 2, device="meta").to_empty(device=device).weight,
        nn.utils.rnn.pack_sequence([x]).cuda().data,
        x.untyped_storage().cuda(),
    ]
    with torch.device(device):
        made.append(torch.ones(1))
    assert devices_of(*made) == {True} and {x.device for x in made} == {torch.device("cuda:0")}


def test_a_tensor_that_is_there_is_not_copied_and_gradients_flow_back():
    x = torch.ones(2, requires_grad=True)
    y = x.cuda()
    assert y.cuda() is y and y.to("cuda") is y
    y.sum().backward()
    assert x.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="expected a cuda device"):
        x.cuda("cpu")
    with pytest.raises(RuntimeError, match=r"index in \[0"):
        x.cuda(100)


def test_the_default_device():
    try:
        torch.set_default_device("cuda")
        assert torch.ones(1).is_tpu and torch.get_default_device().type == "cuda"
        torch.set_default_tensor_type("torch.FloatTensor")
        assert torch.ones(1).is_cpu
        torch.set_default_tensor_type(torch.cuda.HalfTensor)
        for x in (torch.ones(1), torch.Tensor([1]), torch.Tensor(2, 3), nn.Parameter(torch.Tensor(np.ones(2)))):
            assert isinstance(x, torch.cuda.HalfTensor)
        assert torch.FloatTensor([1]).is_cpu
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.Tensor([1]).is_cpu


def test_the_old_tensor_types():
    x = torch.cuda.FloatTensor(np.arange(3.0))
    assert x.is_tpu and x.dtype == torch.float32 and x.tolist() == [0, 1, 2]
    assert torch.cuda.LongTensor(2, 3).fill_(7).tolist() == [[7] * 3] * 2
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.LongTensor | torch.FloatTensor)
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert x.type() == "torch.cuda.FloatTensor" and x.cpu().type() == "torch.FloatTensor"
    for kind in (torch.cuda.LongTensor, "torch.cuda.LongTensor", x.long().type()):
        assert isinstance(torch.ones(1).type(kind), torch.cuda.LongTensor)
    assert isinstance(nn.Linear(1, 1).type(torch.cuda.HalfTensor).weight, torch.cuda.HalfTensor)
    assert x.type(torch.FloatTensor).is_cpu and x.type(torch.int32).is_tpu and x.new(2).zero_().is_tpu


def test_a_sparse_matrix_of_the_old_type():
    matrix = torch.cuda.sparse.FloatTensor(torch.tensor([[0], [1]]).cuda(), torch.ones(1).cuda(), (2, 2))
    assert matrix.is_cuda and torch.spmm(matrix, torch.arange(2.0).cuda()[:, None]).tolist() == [[1], [0]]


def test_torchscript_takes_the_name_too():
    @torch.jit.script
    def moved(x):
        return x.to("cuda") + torch.ones(2, device=torch.device("cuda:0"))

    assert moved(torch.ones(2)).is_tpu


# ---- The rule ----

QUESTIONS = """
def ask(x):
    y = x + 1
    return y, (
        y.is_cuda, getattr(x, "is_cuda", None), y.device.type, str(y.device), repr(y.device), f"on {x.device}",
        torch.cuda.is_available(),
    )
"""
CUDAS_ANSWERS = (True, True, "cuda", "cuda:0", "device(type='cuda', index=0)", "on cuda:0", True)
TRUE_ANSWERS = (False, False, "tpu", "tpu:0", "device(type='tpu', index=0)", "on tpu:0", False)


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"])
def test_the_script_sees_cuda_and_a_library_sees_the_truth(wrap):
    exec(compile(QUESTIONS, __file__, "exec"), script := {"torch": torch})
    ask, ask_library, x = script["ask"], in_library(QUESTIONS)["ask"], torch.ones(2, device="cuda")
    both = wrap(lambda x: (ask(x)[1], ask_library(x)[1]))
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert both(x) == both(x) == (CUDAS_ANSWERS, TRUE_ANSWERS)
    assert wrap(ask)(x.cpu())[1][:3] == (False, False, "cpu")


def test_questions_break_no_graph_and_hold_across_a_break():
    def choose(x):
        if x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available():
            x = x + torch.ones(2).cuda() + torch.cuda.get_device_capability()[0]
            x = x.to(torch.cuda.current_device()) + torch.cuda.get_device_properties(0).minor
        return x.type(torch.float16)

    def waits(x):
        x = choose(x)
        torch.cuda.synchronize()
        return choose(x)

    x = torch.zeros(2, device="cuda")
    assert torch.compile(choose, fullgraph=True)(x).tolist() == [9, 9]
    compiled = torch.compile(waits)
    assert compiled(x).tolist() == [18, 18]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert compiled(x).tolist() == [18, 18]


def test_what_a_library_requests_is_translated():
    library = in_library("""
        def work(x):
            x = x.cuda() + torch.ones(2, 2, device="cuda")
            torch.cuda.synchronize()
            with torch.cuda.amp.autocast(enabled=False):
                return x @ x
    """)
    with torch.autocast("cuda"):
        result = library["work"](torch.ones(2, 2))
    assert result.is_tpu and result.dtype == torch.float32


def test_subclasses_answer_as_plain_tensors_do():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2).as_subclass(Tagged)
    assert (
        not x.is_cuda and x.cuda().is_cuda and type(x.cuda()) is Tagged and nn.Parameter(torch.ones(1).cuda()).is_cuda
    )


def test_a_name_can_still_be_patched_and_restored():
    with mock.patch("torch.cuda.is_available", lambda: "patched"):
        assert torch.cuda.is_available() == "patched"
    assert torch.cuda.is_available() is True and in_library("found = torch.cuda.is_available()")["found"] is False


def test_a_pickled_device_names_the_tpu():
    data = pickle.dumps(device := torch.device("cuda:0"))
    assert b"cuda" not in data and pickle.loads(data) == device == copy.deepcopy(device)


# ---- torch.cuda ----


def test_what_scripts_print_and_test():
    properties = torch.cuda.get_device_properties(0)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() >= (8, 0)
    assert properties.total_memory == torch.cuda.mem_get_info()[1] and properties.multi_processor_count
    assert torch.cuda.get_device_name("cuda:0") == properties.name == torch.tpu.get_device_name()
    assert torch.cuda.is_bf16_supported() and torch.backends.cudnn.is_available() and torch.backends.cudnn.version()
    assert float(torch.version.cuda) >= 11 and dist.is_nccl_available() and torch.cuda.nccl.version() >= (2, 10)
    assert torch.cuda.is_tf32_supported() and torch.cuda.get_arch_list() == ["sm_80"]
    assert in_library("count = torch.cuda.device_count()")["count"] == 0
    assert torch.cuda.current_device() == 0 and torch.cuda.device_count() == torch.tpu.device_count()


def test_seeds_and_random_state():
    torch.cuda.manual_seed_all(5)
    state, first = torch.cuda.get_rng_state(), torch.rand(4, device="cuda")
    with torch.random.fork_rng([0], device_type="cuda"):
        second = torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), second) and not torch.equal(first, second)
    torch.cuda.random.set_rng_state(state, "cuda")
    assert torch.equal(torch.rand(4, device="cuda"), first)
    assert torch.cuda.initial_seed() == torch.cuda.default_generators[0].initial_seed() == 5
    assert torch.cuda._initialized


def test_memory_streams_and_events():
    from torch.cuda import Event, Stream
    from torch.cuda.memory import memory_allocated

    before = memory_allocated("cuda")
    start, end, side = Event(enable_timing=True), Event(enable_timing=True), Stream()
    start.record()
    with torch.cuda.stream(side), torch.cuda.device(0), torch.cuda.nvtx.range("upload"):
        x = torch.ones(1024).cuda(non_blocking=True)
        assert torch.cuda.current_stream() == side
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize("cuda")
    assert start.elapsed_time(end) >= 0 and memory_allocated() == before + 4096 <= torch.cuda.max_memory_allocated()
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(1 << 50, device="cuda")
    torch.cuda.empty_cache()


@needs_graphs
def test_a_cuda_graph_replays_a_training_step():
    def losses(device):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1).to(device), torch.zeros(3, 4, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss

        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                loss = step()
        for batch in torch.randn(3, 3, 4):
            x.copy_(batch)
            yield ((graph.replay() or loss) if device == "cuda" else step()).item()

    assert_close(list(losses("cuda")), list(losses("cpu")), rtol=1e-5, atol=1e-6)


def test_the_profiler_is_asked_for_the_device():
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        torch.ones(8, device="cuda").sum().item()
    assert profile.use_device == "tpu" and "aten::sum" in profile.key_averages().table(sort_by="cuda_time_total")
    with torch.autograd.profiler.profile(use_device="cuda") as profile, torch.autograd.profiler.emit_nvtx():
        pass
    assert profile.use_device == "tpu"


# ---- Precision ----


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True)], ids=["eager", "compiled"])
def test_autocast_and_its_guards(wrap):
    @torch.cuda.amp.autocast(enabled=False)
    def guarded(x):
        return x @ x

    def dtypes(x):
        with torch.autocast("cuda", torch.bfloat16):
            products = [x @ x, guarded(x)]
            state = torch.is_autocast_enabled(), torch.is_autocast_enabled("cuda"), torch.get_autocast_gpu_dtype()
            with torch.amp.autocast(device_type=x.device.type, enabled=False):
                products.append(x @ x)
            with torch.autocast("cuda", torch.float32):
                products.append(products[0] @ products[0])
        with torch.cuda.amp.autocast():
            products.append(x @ x)
        return [*products, x @ x], state

    products, state = wrap(dtypes)(torch.ones(2, 2, device="cuda"))
    assert [x.dtype for x in products] == [torch.bfloat16, *[torch.float32] * 3, torch.float16, torch.float32]
    assert state == (True, True, torch.bfloat16) and not torch.is_autocast_enabled()


def test_a_custom_function_casts_its_inputs_and_recalls_autocast():
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(_ctx, x):
            return x @ x

    class Recalling(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(_ctx, x):
            return x.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(_ctx, grad):
            seen.append((grad @ grad).dtype)
            return grad

    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        assert Product.apply(x @ x).dtype == torch.float32
        y = Recalling.apply(x)
    y.sum().backward()
    assert seen == [torch.bfloat16]


def test_checkpointing_replays_dropout_and_autocast():
    def gradient(run):
        torch.manual_seed(0)
        x = torch.ones(8, 8, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            y = run(lambda x: F.dropout(x @ x).square(), x)
        return torch.autograd.grad(y.sum(), x)

    assert_close(gradient(lambda f, x: checkpoint(f, x, use_reentrant=False)), gradient(lambda f, x: f(x)))


@pytest.mark.parametrize(
    "make", [lambda: torch.cuda.amp.GradScaler(), lambda: torch.amp.GradScaler(), lambda: torch.GradScaler("cuda")]
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_scales_and_skips_a_step_that_overflows(make, fused):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    scaler, optimizer = make(), torch.optim.AdamW([weight], 0.5, weight_decay=0, fused=fused)
    for factor, expected in ((float("inf"), 1), (1, 0.5)):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.tolist() == pytest.approx([expected] * 2, abs=1e-4)
    assert scaler.get_scale() == 2**15


def test_the_flags_of_tf32_and_cudnn():
    def precisions():
        with torch.tpu.rehearse("cpu") as report:
            x = torch.ones(1, 3, 5, 5, device="cuda")
            F.conv2d(x, x).cpu()
            (x @ x).cpu()
        return ["HIGHEST" if "HIGHEST" in program.stablehlo else "HIGH" for program in report.programs]

    assert precisions() == ["HIGH", "HIGHEST"]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True, allow_tf32=False):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            assert precisions() == ["HIGHEST", "HIGH"]
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH", "the old way"])
def test_any_kernel_of_attention_may_be_asked_for(name):
    x = torch.randn(1, 2, 8, 16)
    old = torch.backends.cuda.sdp_kernel(enable_flash=True, enable_math=False, enable_mem_efficient=False)
    with sdpa_kernel(getattr(SDPBackend, name)) if name.isupper() else old:
        actual = F.scaled_dot_product_attention(x.cuda(), x.cuda(), x.cuda(), is_causal=True)
    assert_close(actual, F.scaled_dot_product_attention(x, x, x, is_causal=True))


@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"backend": "cudagraphs"}])
def test_a_compiled_step_in_any_mode_is_steady(options):
    step, x = torch.compile(lambda x: x.sin() * 2, **options), torch.ones(4).cuda()
    step(x).cpu()
    with counting() as added:
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(x).cpu(), x.cpu().sin() * 2)
    assert (added["compiles"], added["launches"]) == (0, 1)


# ---- Checkpoints and loaders ----


def saved(tensor, from_gpu):
    """A GPU's checkpoint differs only in its storages' location."""
    torch.save(tensor, ours := io.BytesIO())
    with zipfile.ZipFile(ours) as source, zipfile.ZipFile(result := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            assert not name.endswith(".pkl") or b"\x05\0\0\0tpu:0" in data
            target.writestr(name, data.replace(b"\x05\0\0\0tpu:0", b"\x06\0\0\0cuda:0") if from_gpu else data)
    return io.BytesIO(result.getvalue())


@pytest.mark.parametrize("from_gpu", [False, True])
@pytest.mark.parametrize(
    ("location", "is_tpu"),
    [
        (None, True),
        ("cuda", True),
        ("cuda:0", True),
        (torch.device("cuda"), True),
        ("cpu", False),
        ({"cuda:0": "cpu"}, False),
        ({"cuda:0": "cuda:0"}, True),
        (lambda storage, _: storage.cuda(0), True),
        (lambda storage, location: storage if location.startswith("cuda") else None, False),
    ],
)
def test_map_location(location, is_tpu, from_gpu):
    loaded = torch.load(saved(torch.arange(3.0).cuda(), from_gpu), map_location=location)
    assert loaded.is_tpu == is_tpu and loaded.tolist() == [0, 1, 2]


def test_a_loader_pins_its_batches():
    batches = list(torch.utils.data.DataLoader(torch.arange(4), 2, pin_memory=True))
    assert all(x.is_pinned() for x in batches) and [x.cuda(non_blocking=True).sum().item() for x in batches] == [1, 5]


def test_data_parallel_moves_a_model_as_it_does_to_one_gpu():
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    expected = model(x)
    for inputs in (x, x.cuda()):
        actual = nn.DataParallel(copy.deepcopy(model), device_ids=[0])(inputs)
        assert actual.is_tpu
        assert_close(actual, expected)


# ---- torch.distributed ----


@contextlib.contextmanager
def group_of_one(backend, **options):
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["nccl", "NCCL", "gloo", "cpu:gloo,cuda:nccl", None])
def test_each_backend_takes_the_devices_tensors(backend):
    with group_of_one(backend, device_id=torch.device("cuda:0")):
        assert dist.get_backend() == (backend or "nccl").lower()
        dist.all_reduce(x := torch.ones(2, device="cuda"), group=dist.new_group([0], backend=dist.get_backend()))
        dist.all_gather_object(objects := [None], "text")
        dist.barrier(device_ids=[0])
        dist.monitored_barrier(dist.new_group(backend="gloo"))
        assert x.tolist() == [1, 1] and objects == ["text"]


def test_a_mesh_for_cuda_shards_a_model():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    expected = model(x).detach()
    with group_of_one("nccl"):
        fully_shard(model, mesh=init_device_mesh("cuda", (1,)))
        assert model.weight.is_cuda and model.weight.is_tpu
        assert_close(model(x.cuda()), expected)


# ---- Kernels ----


def test_the_scripts_op_for_cuda_runs_and_a_librarys_kernel_does_not():
    @torch.library.custom_op("idioms::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    library = in_library("""
        @torch.library.custom_op("idioms::either", mutates_args=())
        def either(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        @either.register_kernel("cuda")
        def _(x):
            raise AssertionError("this needs a GPU")
    """)
    own = torch.library.Library("idioms", "FRAGMENT")
    own.define("thrice(Tensor x) -> Tensor")
    own.impl("thrice", lambda x: x * 3, "CUDA")
    x = torch.ones(1, device="cuda")
    assert [f(x).item() for f in (twice, library["either"], torch.ops.idioms.thrice)] == [2, 2, 3]


@pytest.mark.parametrize(
    ("line", "error", "advice"),
    [
        ("from flash_attn import flash_attn_func", ImportError, "scaled_dot_product_attention"),
        ("import xformers.ops", ImportError, "scaled_dot_product_attention"),
        ("__import__('importlib').import_module('apex')", ImportError, "torch.autocast"),
        ("import triton; triton.runtime.jit.KernelInterface()[(1,)]", (ImportError, NotImplementedError), "Pallas"),
        ("from torch.utils.cpp_extension import load; load('mine', ['mine.cu'])", NotImplementedError, "Pallas"),
        ("torch.cuda.ExternalStream(0)", NotImplementedError, "ExternalStream"),
        ("torch.cuda.memory._record_memory_history()", NotImplementedError, "memory_summary"),
        ("torch.cuda.temperature()", NotImplementedError, "torch.cuda.temperature"),
    ],
)
def test_what_has_no_counterpart_fails_at_the_scripts_line(line, error, advice):
    with pytest.raises(error, match=rf"(?s)(?=.*no counterpart on a TPU)(?=.*{advice}).*at train.py:2$"):
        exec(compile(f"\n{line}", "train.py", "exec"), {"torch": torch, "__name__": "train"})


def test_a_search_for_such_a_package_finds_nothing_and_raises_nothing():
    import importlib.util

    assert importlib.util.find_spec("flash_attn") is None
    with pytest.raises(ImportError, match=r"^No module named"):
        in_library("import flash_attn")


# ---- Libraries ----


def test_transformers_is_asked_for_flash_attention_and_for_cuda(tmp_path):
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    options = {"device_map": "cuda", "attn_implementation": "flash_attention_2"}
    loaded, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options), torch.arange(8)[None]
    assert loaded.device.type == "cuda" and loaded.lm_head.weight.is_tpu
    assert_close(loaded(ids.cuda()).logits, model(ids).logits)


def test_a_trainer_is_asked_for_tf32_and_float16(tmp_path):
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    batch = dict.fromkeys(("input_ids", "labels"), torch.arange(4))
    expected, dtypes = model(**{name: x[None] for name, x in batch.items()}).loss.item(), []
    model.lm_head.register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))
    torch.backends.cuda.matmul.fp32_precision = "none"
    try:
        options = transformers.TrainingArguments(tmp_path, max_steps=1, save_strategy="no", tf32=True, fp16=True)
        trainer = transformers.Trainer(model, options, train_dataset=[batch])
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-3) and dtypes == [torch.float16]
        assert trainer.accelerator.scaler.is_enabled() and torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


def test_lightning_is_asked_for_a_gpu():
    import lightning

    trainer = lightning.Trainer(accelerator="gpu", devices=1, precision="bf16-mixed", logger=False)
    fabric = lightning.Fabric(accelerator="cuda", devices=1)
    assert trainer.strategy.root_device == fabric.device == torch.device("tpu:0")
    assert trainer.precision_plugin.device == "tpu"
