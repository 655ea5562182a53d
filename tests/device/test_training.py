"""Autograd and the tools around a training loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, assert_matches_cpu, counting
from torch import nn
from torch.utils.checkpoint import checkpoint


def test_moving_a_model_keeps_tied_weights_and_an_earlier_optimizer(mode):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        model.to(device)
        assert model[1].weight is model[0].weight
        ids = torch.arange(7, device=device)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(model(ids), ids.flip(0)).backward()
            optimizer.step()
        return model.cpu().state_dict()

    assert_close(train("tpu"), train("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lowers_products_and_keeps_losses_wide(dtype):
    layer, x = nn.Linear(8, 4).to("tpu"), torch.randn(3, 8).to("tpu")
    with torch.autocast("tpu", dtype):
        y = layer(x)
        loss = F.cross_entropy(y, torch.arange(3, device="tpu"))
        assert (y.dtype, loss.dtype, y.softmax(1).dtype, y.norm().dtype) == (dtype, *[torch.float32] * 3)
    loss.backward()
    assert layer.weight.grad.dtype == torch.float32
    assert_close(y, F.linear(*(t.cpu().to(dtype) for t in (x, layer.weight, layer.bias))))


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_scaler_skips_a_step_with_an_infinity(fused):
    def train(device):
        weight = nn.Parameter(torch.ones(3, device=device))
        optimizer = torch.optim.Adam([weight], 0.1, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2)
        history = []
        for factor in (1.0, torch.inf, 2.0, 3.0, 1.0):
            optimizer.zero_grad()
            scaler.scale((weight * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            history.append((weight.detach().clone(), scaler.get_scale()))
        return history

    assert_close(train("tpu"), train("cpu"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_dropout(reentrant, mode):
    block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.5), nn.Tanh()).to("tpu")

    def gradients(run):
        torch.manual_seed(1)
        x = torch.ones(4, 6, device="tpu", requires_grad=True)
        block.zero_grad()
        run(x).sum().backward()
        return x.grad, block[0].weight.grad

    assert_close(gradients(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradients(block))


def test_inference_mode(mode):
    model = nn.Sequential(nn.Linear(5, 6), nn.Hardswish(), nn.GLU())
    x = torch.randn(2, 5)
    with torch.inference_mode():
        y = copy.deepcopy(model).to("tpu")(x.to("tpu"))
        y[0].mul_(2)
        assert y.is_inference()
        assert_close(y[y != 0], (model(x) * torch.tensor([[2], [1]])).flatten())


def test_autograd_notices_an_overwritten_tensor():
    y = torch.ones(2, device="tpu", requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("make_table", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "make_optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)]
)
def test_tables_train_with_sparse_gradients(make_table, make_optimizer):
    def train(device):
        torch.manual_seed(0)
        table = make_table(9, 3, sparse=True, padding_idx=0).to(device)
        optimizer = make_optimizer(table.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            for ids in ([[1, 4], [4, 0]], [[7, 1], [2, 2]]):
                table(torch.tensor(ids, device=device)).sin().sum().backward()
            optimizer.step()
        assert table.weight.grad.is_sparse
        return table.weight, table.weight.grad.to_dense(), table.weight.grad.cpu().to_dense()

    assert_close(train("tpu"), train("cpu"))


def test_second_derivatives():
    def penalty(x, weight):
        y = F.layer_norm(F.conv1d(x, weight).tanh(), (3,)).softmax(-1)[..., 0].sum()
        (grad,) = torch.autograd.grad(y, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight)

    assert_matches_cpu(
        penalty, *(torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((2, 2, 5), (3, 2, 3)))
    )


def test_function_transforms():
    def transforms(weight, batch):
        def loss(w, x):
            return F.gelu(w @ x).logsumexp(0)

        each = torch.func.vmap(torch.func.grad(loss), (None, 0))(weight, batch)
        return (
            each,
            torch.func.hessian(loss, 1)(weight, batch[0]),
            torch.func.jvp(loss, (weight, batch[0]), (weight, batch[1])),
        )

    assert_matches_cpu(transforms, torch.randn(3, 4), torch.randn(5, 4))


@pytest.mark.parametrize("case", ["causal", "blank row", "grouped", "learned bias"])
def test_attention_and_its_gradients(case):
    def attend(q, k, v, bias):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = {"blank row": (bias > 0).index_fill(0, torch.tensor([1], device=q.device), False), "learned bias": bias}
        if case == "grouped":
            k, v = k[:, :2], v[:, :2]
        y = F.scaled_dot_product_attention(
            q, k, v, mask.get(case), is_causal=case == "causal", enable_gqa=case == "grouped"
        )
        return y, [x.contiguous() for x in torch.autograd.grad(y.sin().sum(), (q, k, v, bias), materialize_grads=True)]

    shapes = (2, 5, 4, 8), (2, 7, 4, 8), (2, 7, 4, 8), (5, 7)
    assert_matches_cpu(attend, *(torch.randn(shape, requires_grad=True) for shape in shapes))


def test_attention_drops_the_same_weights_forward_and_backward():
    q, k = torch.randn(2, 1, 1, 32, 32).to("tpu")
    v = torch.eye(32, device="tpu")[None, None].requires_grad_()
    weights = F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    assert 0.4 < (weights == 0).float().mean() < 0.6
    assert_close(weights[weights != 0], 2 * F.scaled_dot_product_attention(q, k, v)[weights != 0])
    assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.mT)


def test_masked_assignment_reads_nothing_back():
    def fill(x, rows):
        x[x > 1] = 0
        x[torch.arange(4, device=x.device) % 2 == 0] = rows
        x[:, x[0] < 0] = 5
        return x

    x, rows = torch.randn(4, 3), torch.randn(2, 3)
    with counting() as counts:
        result = fill(x.to("tpu"), rows.to("tpu"))
    assert counts["host_reads"] == 0
    assert_close(result, fill(x, rows))


@pytest.mark.parametrize(
    "select",
    [torch.nonzero, torch.unique, lambda x: x[x > 2], lambda x: x.masked_select(x > 2), torch.repeat_interleave],
)
def test_a_shape_that_depends_on_data_costs_one_read(select):
    x = torch.randint(5, (30,))
    with counting() as counts:
        result = select(x.to("tpu"))
    assert counts["host_reads"] == 1
    assert_close(result, select(x))
