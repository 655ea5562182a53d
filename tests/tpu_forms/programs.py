"""The cases that the sweep lacks: whole training steps, optimizers, draws, collectives and kernels."""

import copy
import itertools
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads
from torch import nn
from torch.testing._internal.common_optimizers import optim_db
from torch.utils.checkpoint import checkpoint

from tpu_forms.survey import Case

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def cases():
    for name, dtype in [*itertools.product(workloads.MODELS, FLOATS[1:2]), ("bert", FLOATS[0]), ("resnet", FLOATS[2])]:
        yield Case(f"workload/{name}/{dtype}", partial(_workload, name, dtype))
    for info in optim_db:
        if not info.only_supports_sparse_grads:
            yield Case(f"optimizer/{info.name}", partial(_optimize, info))
    for dtype, level in itertools.product(FLOATS, torch.tpu.Precision):
        yield Case(f"products/{dtype}/{level.name}", partial(_multiply, dtype, level))
    for dtype in FLOATS:
        yield Case(f"padded/{dtype}", partial(_train_on_changing_lengths, dtype))
        yield Case(f"draws/{dtype}", partial(_draw, dtype))
        yield Case(f"long attention/{dtype}", partial(_attend, dtype), "v6e")
        yield Case(f"experts and tables/{dtype}", partial(_look_up, dtype), "v6e")
    for dtype in (*FLOATS, torch.float64, torch.complex64, torch.int64, torch.int32, torch.uint8, torch.bool):
        yield Case(f"basics/{dtype}", partial(_basics, dtype), has_float64=partial(_is_float64, dtype))
        yield Case(f"collectives/{dtype}", partial(_communicate, dtype), "v5e-4", False, partial(_is_float64, dtype))
    for function in (_pieces, _single_ops, _compiled, _scaler, _ranges, _quantized, _sparse):
        yield Case(function.__name__[1:], function)


def _is_float64(dtype):
    return dtype == torch.float64


def _weight(*shape, dtype=torch.float32):
    """A rehearsal computes nothing that depends on a weight, which saves the CPU plugin's compiles."""
    return torch.ones(shape, dtype=dtype).to("tpu").requires_grad_()


def _gradients(result, *weights):
    return result, torch.autograd.grad(result.sum(), weights)


def _workload(name, dtype):
    model, (inputs, labels) = workloads.build(name, "small")
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())
    with torch.autocast("tpu", dtype, enabled=dtype != torch.float32):
        loss = F.cross_entropy(model(inputs.to("tpu")), labels.to("tpu"))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return model, loss


def _sparse():
    results = []
    for dtype, index_type in itertools.product(FLOATS[:2], (torch.int, torch.long)):
        values, x = _weight(3, dtype=dtype), _weight(3, 2, dtype=dtype)
        starts, columns = (torch.tensor(each, dtype=index_type).to("tpu") for each in ([0, 1, 2, 3], [1, 0, 2]))
        options = {"size": (3, 3), "check_invariants": False}
        coo = torch.sparse_coo_tensor(torch.stack([starts[:3], columns]), values, is_coalesced=True, **options)
        for matrix in (coo, torch.sparse_csr_tensor(starts, columns, values, **options)):
            results.append(_gradients(torch.sparse.mm(matrix, x), values, x))
    return results


def _optimize(info):
    weights = []
    flags = [{}, *({name: True} for name in ("fused",) if name in info.supported_impls)]
    flags += [{"capturable": True}] * info.has_capturable_arg
    for case, flag in itertools.product(info.optim_inputs_func(device="cpu", dtype=torch.float32), flags):
        weights.append(weight := _weight(4, 3))
        optimizer = info.optim_cls([weight], **copy.deepcopy(case.kwargs) | flag)
        weight.grad = weight.detach().clone()
        for _ in range(2):
            optimizer.step(weight.sum)
    return weights


def _multiply(dtype, level):
    x, kernel = _weight(2, 4, 8, 8, dtype=dtype), _weight(4, 1, 3, 3, dtype=dtype)
    with torch.tpu.precision(level):
        y = F.conv2d(x, kernel, stride=2, groups=4) + F.conv2d(x, kernel, dilation=2, groups=4)[..., 1:, 1:]
        return _gradients(F.scaled_dot_product_attention(y, y @ y, y), x, kernel)


def _train_on_changing_lengths(dtype):
    table, kernel = _weight(50, 16, dtype=dtype), _weight(16, 16, 3, dtype=dtype)
    for length in (19, 21, 23):
        x = F.embedding(torch.zeros(3, length, dtype=torch.long).to("tpu"), table)
        x = F.max_pool1d(F.conv1d(F.dropout(x).mT, kernel, padding=1), 3, 1, 1).mT.flip(1).cumsum(1)
        x = F.scaled_dot_product_attention(*[x[:, None]] * 3, dropout_p=0.1, is_causal=True)[:, 0]
        x = torch.cat([x.sort(1).values, x[:, 1:].topk(2, 1).values], 1)
        _held = _gradients(F.layer_norm(x, [16]).mean(1), table, kernel)
        torch.tpu.synchronize()


def _pieces():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(6))).to("tpu")
    x = _weight(5, 2, 16)
    for layer in model:
        x = checkpoint(layer, x, use_reentrant=False)
    return _gradients(x, *model.parameters())


def _single_ops():
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.STRICT):
        x = _weight(4, 4)
        return _gradients((x @ x).relu_()[1:], x)


def _compiled():
    """From its second value on, a Python float reaches the graph as a float64 tensor."""
    torch.compiler.reset()
    function = torch.compile(lambda x, scale: F.dropout(x @ x * scale) + scale / 3)
    return [_gradients(function(x := _weight(4, 4), scale), x) for scale in (0.1, 0.2, 0.3)]


def _scaler():
    weight, scaler = _weight(4, 3), torch.amp.GradScaler("tpu")
    for fused in (True, False):
        scaler.scale(weight.sum()).backward()
        scaler.step(torch.optim.Adam([weight], fused=fused))
        scaler.update()
    return weight, scaler


def _ranges():
    ranges = [torch.arange(0.5, 3, 0.1, dtype=dtype, device="tpu") for dtype in FLOATS]
    return ranges, torch.linspace(0, 1, 7, device="tpu"), torch.hann_window(8, device="tpu")


def _draw(dtype):
    x = torch.empty(600, 500, dtype=dtype, device="tpu")  # Too large for a rehearsal to compute.
    drawn = [torch.poisson(x), torch.binomial(x, x), torch._standard_gamma(x), x.multinomial(3, True), F.dropout(x)]
    for name in ("uniform_", "normal_", "exponential_", "cauchy_", "log_normal_", "random_"):
        drawn.append(getattr(x.clone(), name)())
    if dtype == torch.float32:
        drawn += [torch.randint(2, (5,), dtype=whole, device="tpu") for whole in (torch.int64, torch.uint8)]
        drawn.append(torch.randperm(2000, device="tpu"))
    return drawn


def _attend(dtype):
    x = _weight(1, 1, 2100, 64, dtype=dtype)
    dropouts = (0, 0.1) if dtype == torch.bfloat16 else (0.1,)
    return [_gradients(F.scaled_dot_product_attention(x, x, x, None, p, is_causal=True), x) for p in dropouts]


def _look_up(dtype):
    table, experts = _weight(20_000, 8, dtype=dtype), _weight(2, 8, 8, dtype=dtype)
    rows = F.embedding(torch.zeros(1024, dtype=torch.long).to("tpu"), table)
    return _gradients(torch.tpu.ops.ragged_dot(rows, experts, torch.tensor([24, 1000]).to("tpu")), table, experts)


def _quantized():
    x, one = _weight(32, 32), torch.ones((), device="tpu")
    products = [torch._int_mm(x.to(torch.int8), x.to(torch.int8))]
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        products.append(torch._scaled_mm(x.to(dtype), x.to(dtype).T, one, one, out_dtype=torch.float32))
    return products


def _basics(dtype):
    """One op of each kind in each dtype, so that a pattern's use does not hang on OpInfo's samples."""
    x, index = torch.empty(2100, 2100, dtype=dtype, device="tpu"), torch.zeros(2100, 2, dtype=torch.long).to("tpu")
    x = x * x  # Too large for a rehearsal to compute.
    results = [x[::2, 1:].flip(0), x.gather(1, index), x.scatter(1, index, x), x.scatter_add(1, index, x), x == x.T]
    results += [F.pad(x, (1, -1)), x.float(), x.sum(0, dtype=dtype), x.cumsum(0, dtype=dtype)]
    if not dtype.is_complex:
        results += [x.sort(), x.max(0), x.cummax(0), x < x.T]
    if dtype not in (torch.bool, torch.int64):
        results.append(x[None] @ x[None])
    if dtype not in (torch.bool, torch.complex64):
        results += [F.max_pool2d(x[None], 2, dilation=2, return_indices=True), F.max_pool2d(x[None], 2)]
    if dtype in (torch.float64, torch.complex64):
        results += [x.tanh(), torch.linalg.qr(x), torch.linalg.cholesky_ex(x)]
    if dtype == torch.float64:
        results += [F.conv1d(x[None], x[..., None], stride=2), torch.rand_like(x)]
    return results


def _communicate(dtype):
    dist.init_process_group()
    x, kinds = torch.ones(1024, 128, dtype=dtype).to("tpu"), dist.ReduceOp
    reductions = [kinds.SUM] if dtype.is_complex else [kinds.SUM, kinds.PRODUCT, kinds.MIN, kinds.MAX]
    reductions += [] if dtype.is_complex or dtype.is_floating_point else [kinds.BAND, kinds.BOR, kinds.BXOR]
    for reduction in reductions:
        dist.all_reduce(x, reduction)
        dist.reduce_scatter_tensor(x[:256], x.clone(), reduction)
    dist.broadcast(x, 1)
    dist.all_gather_into_tensor(x, x[:256].clone())
    dist.all_to_all_single(x, x.clone())
    dist.send(x, 1)
    return x
