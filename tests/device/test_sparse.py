"""Products of sparse and dense matrices run on the device. Other sparse ops fall back, visibly."""

import contextlib
import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, counting, line_of, on, run_python, without_warm_up

from torchtpu._decompositions import sparse_products

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*", "ignore:.*runs on the CPU")

INDICES = torch.tensor([[3, 0, 3, 1, 0, 3], [2, 4, 0, 1, 4, 2]])  # Unordered, with repeats and an empty row.


def uncoalesced(dtype=torch.float32):
    return torch.sparse_coo_tensor(INDICES, torch.tensor([1, 2, 3, -4, 5, 6], dtype=dtype), (4, 5))


def narrow_csr(dtype=torch.float32):
    x = uncoalesced(dtype).to_sparse_csr()
    return torch.sparse_csr_tensor(x.crow_indices().int(), x.col_indices().int(), x.values(), x.shape)


MATRICES = {
    "uncoalesced": uncoalesced,
    "coo": lambda dtype=torch.float32: uncoalesced(dtype).coalesce(),
    "csr": lambda dtype=torch.float32: uncoalesced(dtype).to_sparse_csr(),
    "csc": lambda dtype=torch.float32: uncoalesced(dtype).to_sparse_csc(),
    "int32 csr": narrow_csr,
    "empty coo": lambda dtype=torch.float32: torch.zeros(4, 5, dtype=dtype).to_sparse(),
    "empty csr": lambda dtype=torch.float32: torch.zeros(4, 5, dtype=dtype).to_sparse_csr(),
}
each_matrix = pytest.mark.parametrize("make", MATRICES.values(), ids=MATRICES)

# Of a sparse (4, 5), and a dense (5, 4).
PRODUCTS = {
    "mm": torch.mm,
    "@": lambda a, x: a @ x,
    "dense @": lambda a, x: x @ a,
    "vector": lambda a, x: a @ x[:, 0],
    "vector @": lambda a, x: x[0] @ a,
    "batch @": lambda a, x: torch.stack([x, -x]) @ a,
    "transposed": lambda a, x: a.t() @ x.t(),
    "sparse.mm": torch.sparse.mm,
    "dense sparse.mm": lambda a, x: torch.sparse.mm(x, a),
    "spmm": torch.spmm,
    "addmm": lambda a, x: torch.addmm(x[0], a, x, beta=0.5, alpha=-2),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x[:4], a, x, beta=2, alpha=3),
    "mv": lambda a, x: torch.mv(a, x[:, 1]),
    "addmv": lambda a, x: torch.addmv(x[0], a, x[:, 1], beta=2, alpha=3),
    "linear input": lambda a, x: F.linear(a, x.t(), x[0]),
    "linear weight": lambda a, x: F.linear(x.t(), a, x[0]),
    "linear without bias": lambda a, x: F.linear(x.t(), a),
}


def some(names, *everyday):
    return [pytest.param(name, marks=() if name in everyday else pytest.mark.long) for name in names]


def assert_same(actual, expected):
    assert (actual.device.type, actual.layout) == ("tpu", expected.layout)
    actual = actual.cpu()
    assert_close(*((actual.coalesce(), expected.coalesce()) if expected.is_sparse else (actual, expected)))


@contextlib.contextmanager
def falling_back(op):
    yield
    assert f"aten::{op}" in torch.tpu.stats()["fallbacks"]
    torch.tpu.reset_stats()


# ---- Products ----


@pytest.mark.parametrize("name", some(MATRICES, "uncoalesced", "int32 csr"))
def test_each_spelling_of_a_product_has_the_dense_values_and_gradient(name):
    def run(a, x):
        results = [product(a, x) for product in PRODUCTS.values()]
        grads = [torch.autograd.grad(y, x, y.detach().cos())[0] for y in results]
        return dict(zip(PRODUCTS, zip(results, grads, strict=True), strict=True))

    make, x = MATRICES[name], torch.randn(5, 4, requires_grad=True)
    assert_close(run(make().to("tpu"), on("tpu", x)), run(make().to_dense(), x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", some(["uncoalesced", "coo", "csr", "int32 csr", "empty coo"], "uncoalesced", "csr"))
@pytest.mark.parametrize("product", some(["mm", "sparse.mm", "sparse.addmm", "mv"], "mm", "sparse.mm"))
def test_a_sparse_leaf_gets_the_cpus_gradient(name, product):
    def run(device):
        a = MATRICES[name]().to(device).requires_grad_()
        for _ in range(2):
            PRODUCTS[product](a, x.to(device)).square().sum().backward()
        return a.grad

    x = torch.randint(-3, 4, (5, 4)).float()
    assert_same(run("tpu"), run("cpu"))


def from_values(layout, values):
    if layout == "csr":
        starts, columns = torch.tensor([0, 2, 3, 3, 6]), torch.tensor([0, 4, 1, 0, 2, 3])
        return torch.sparse_csr_tensor(starts, columns, values, (4, 5), device=values.device)
    indices = INDICES if layout == "uncoalesced" else torch.tensor([[0, 0, 1, 3, 3, 3], [0, 4, 1, 0, 2, 3]])
    return torch.sparse_coo_tensor(indices, values, (4, 5), device=values.device, is_coalesced=layout == "coo")


@pytest.mark.parametrize("layout", ["uncoalesced", "coo", "csr"])
@pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm, lambda a, x: a.to_dense() @ x])
def test_the_values_get_the_cpus_gradient(layout, product):
    def run(values, x):
        a = from_values(layout, values)
        return torch.autograd.grad(product(a, product(a, x).repeat(2, 1)[:5]).sin().sum(), (values, x))

    inputs = torch.randn(6, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    assert_close(run(*on("tpu", inputs)), run(*inputs))


def test_bmm():
    def run(a, x):
        y = torch.bmm(a, x)
        return y, *torch.autograd.grad(y.sin().sum(), (a, x))

    inputs = torch.randn(3, 4, 5).relu().to_sparse().requires_grad_(), torch.randn(3, 5, 2, requires_grad=True)
    assert_close(run(*on("tpu", inputs)), run(*inputs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.complex64])
def test_products_of_other_dtypes(dtype):
    x = torch.randint(-3, 4, (5, 4)).to(dtype)
    for make in (uncoalesced, narrow_csr):
        for name in ("mm", "dense @", "sparse.addmm"):
            assert_same(PRODUCTS[name](make(dtype).to("tpu"), x.to("tpu")), PRODUCTS[name](make(dtype).to_dense(), x))


def test_bfloat16_is_summed_in_float32():
    ones = torch.ones(1, 1024, dtype=torch.bfloat16, device="tpu")
    assert (ones.to_sparse() @ ones.t()).item() == 1024


@pytest.mark.parametrize("layout", ["uncoalesced", "csr"])
@pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm, lambda a, x: F.linear(x.t(), a).t()])
def test_autocast(layout, product):
    """Only torch.sparse.mm gives a sparse gradient, and on any device a sparse tensor's cast takes no other."""
    inputs = torch.randint(4, (5, 3)).float().requires_grad_(), torch.randint(4, (6,)).float()
    count = 2 if inputs[1].requires_grad_(product is torch.sparse.mm).requires_grad else 1
    x, values = on("tpu", inputs)
    with torch.autocast("tpu", torch.bfloat16):
        y = product(from_values(layout, values), x)
    expected = from_values(layout, inputs[1]).to_dense() @ inputs[0]
    assert_same(y, expected.bfloat16())
    assert_close(torch.autograd.grad(y.sum(), (x, values)[:count]), torch.autograd.grad(expected.sum(), inputs[:count]))


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 0, 2), (3, 2, 0)])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_products_without_elements(shape, layout):
    a, x = torch.ones(shape[:2]), torch.ones(shape[1:])
    assert_same(a.to("tpu").to_sparse(layout=layout) @ x.to("tpu"), a @ x)


def test_products_in_place_and_into_out():
    def run(a, x):
        out, nans = x.new_empty(0), x.new_full((4, 4), torch.nan)
        assert torch.mm(a, x, out=out) is out
        return out, x[:4].clone().addmm_(a, x, alpha=2), nans.addmm_(a, x, beta=0), x[0].clone().addmv_(a, x[:, 0])

    x = torch.randn(5, 4)
    assert_close(run(narrow_csr().to("tpu"), x.to("tpu")), run(narrow_csr().to_dense(), x))


def test_a_large_product_runs_in_blocks(monkeypatch):
    monkeypatch.setattr(sparse_products, "_MOST_TERMS", 70)
    a, x = torch.randn(11, 13).relu().to_sparse(), torch.randn(13, 7)
    assert_same(a.to("tpu") @ x.to("tpu"), a @ x)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, x: a @ x.t(),
        lambda a, x: a @ x.double(),
        lambda a, x: a @ x.cpu(),
        lambda a, x: a.cpu() @ x,
        lambda a, x: torch.addmm(x, a, x),
        lambda a, x: torch.mm(a, x, out=x.int()),
        lambda a, x: torch.mv(a, x),
    ],
)
def test_bad_factors_are_refused(call):
    with pytest.raises(RuntimeError, match=r"(?i)expected|must match"):
        call(uncoalesced().to("tpu"), torch.ones(5, 4, device="tpu"))


BAD_INDICES = {
    "row": lambda: torch.sparse_coo_tensor([[0, 2], [0, 0]], [1.0, 2.0], (2, 2), device="tpu"),
    "column": lambda: torch.sparse_coo_tensor([[0, 1], [2, 0]], [1.0, 2.0], (2, 2), device="tpu"),
    "negative": lambda: torch.sparse_coo_tensor([[0, 1], [0, -1]], [1.0, 2.0], (2, 2), device="tpu"),
    "beyond int32": lambda: torch.sparse_coo_tensor([[0, 1], [0, 1 << 32]], [1.0, 2.0], (2, 2), device="tpu"),
    "csr column": lambda: torch.sparse_csr_tensor([0, 1, 2], [2, 0], [1.0, 2.0], (2, 2), device="tpu"),
    "csr start": lambda: torch.sparse_csr_tensor([0, 1, 3], [1, 0], [1.0, 2.0], (2, 2), device="tpu"),
}


@pytest.mark.parametrize("name", some(BAD_INDICES, "negative", "csr column"))
def test_an_index_out_of_range_is_an_error(name):
    x = torch.ones(2, 2, device="tpu")
    for use in (
        x.mm,
        x.sparse_mask,
        torch.Tensor.to_dense,
        torch.sum,
        lambda a: a @ x,
        lambda a: a.to_sparse_csc() @ x,
    ):
        with pytest.raises(RuntimeError, match=r"expected .*indices"):
            use(BAD_INDICES[name]()).cpu()
    torch.tpu.reset_stats()


@pytest.mark.parametrize("layout", ["uncoalesced", "coo", "csr"])
def test_a_steady_step_is_one_launch_and_reads_nothing(layout):
    def train(device, steps):
        values, weight = on(device, start)
        optimizer = torch.optim.SGD([values, weight], 0.01)
        for _ in range(steps):
            # The gradient of an uncoalesced matrix has as many values as that has places, which the host must read.
            a = from_values(layout, values.detach() if layout == "uncoalesced" else values)
            (a.t() @ torch.sparse.mm(a, weight).tanh()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return values, weight

    start = torch.randn(6, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    with without_warm_up():  # Padded by an earlier test's hint, the step would be large enough to start as pieces.
        assert_close(train("tpu", 4), train("cpu", 4))
        with counting() as added:
            trained = train("tpu", 4)
            torch.tpu.synchronize()
    assert (added["compiles"], added["launches"], added["host_reads"]) == (0, 4, 0)
    assert trained[1].isfinite().all()


@pytest.mark.parametrize("name", ["uncoalesced", "csr"])
def test_a_sparse_parameter_trains_and_does_not_grow(name):
    def train(device):
        module = torch.nn.ParameterList([MATRICES[name]()]).to(device)
        optimizer = torch.optim.SGD(module.parameters(), 0.01, momentum=0.5)
        for _ in range(3):
            torch.sparse.mm(module[0], x.to(device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return module[0].detach()

    x = torch.randn(5, 2)
    assert_same(trained := train("tpu"), train("cpu"))
    assert trained._nnz() == 4


@pytest.mark.long
def test_a_compiled_function_may_multiply_by_a_sparse_matrix():
    a, x = uncoalesced(), torch.randn(5, 2)
    function = torch.compile(lambda a, x: torch.sparse.mm(a, x.sin()).relu() + 1)
    assert_same(function(a.to("tpu"), x.to("tpu")), (a @ x.sin()).relu() + 1)


# ---- Making, moving and saving ----

LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]


@pytest.mark.parametrize("source", [torch.strided, *LAYOUTS])
def test_conversions_stay_on_the_device(source):
    x = uncoalesced().to_dense()
    x = x if source == torch.strided else x.to_sparse(layout=source)
    for convert in ("to_dense", "to_sparse", "to_sparse_coo", "to_sparse_csr", "to_sparse_csc"):
        assert_same(getattr(x.to("tpu"), convert)(), getattr(x, convert)())


@each_matrix
def test_printing_copying_and_saving(make):
    x = make().to("tpu")
    assert "".join(repr(x).replace("device='tpu:0',", "").split()) == "".join(repr(make()).split())
    assert_same(copy.deepcopy(x), make())
    assert_same(x.double(), make().double())
    torch.save(x, file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue())), make())
    assert_close(torch.load(io.BytesIO(file.getvalue()), map_location="cpu").to_dense(), make().to_dense())
    torch.save(make(), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), map_location="tpu"), make())


def test_invariants_are_checked_on_request():
    def coo(rows, **options):
        return torch.sparse_coo_tensor([rows, [2, 0]], [1.0, 2.0], (2, 3), is_coalesced=True, **options)

    def csr(starts, **options):
        return torch.sparse_csr_tensor(starts, [2, 0], [1.0, 2.0], (2, 3), **options)

    for make, good, bad in ((coo, [0, 1], [1, 0]), (csr, [0, 1, 2], [0, 2, 1])):
        assert_same(make(good, device="tpu", check_invariants=True), make(good))
        with pytest.raises(RuntimeError, match=r"is_coalesced|is not satisfied"):
            make(bad, device="tpu", check_invariants=True)


# ---- The rest ----


@pytest.mark.parametrize("name", ["coo", "csr"])
@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("sin", torch.sin),
        ("abs", torch.abs),
        ("sum", torch.sum),
        ("mul", lambda a: a * a),
        ("mm", lambda a: torch.mm(a, a.t().to_sparse(layout=a.layout))),
        ("sin_", lambda a: a.sin_()),
        ("sin", lambda a: torch.sin(a, out=torch.empty_like(a))),
        ("add", lambda a: torch.add(a, a, out=torch.zeros_like(a))),
    ],
)
def test_other_ops_fall_back_with_the_cpus_values(name, op, call):
    with falling_back(op):
        assert_same(call(MATRICES[name]().to("tpu")), call(MATRICES[name]()))


@pytest.mark.parametrize("name", ["coo", "csr"])
def test_a_write_in_place_reaches_the_values(name):
    x = MATRICES[name]().to("tpu")
    values = x.values()
    with falling_back("sin_"):
        assert x.mul_(2).sin_() is x
    assert_same(values, (MATRICES[name]().values() * 2).sin())


def test_a_collective_is_refused_and_not_run_on_a_copy():
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    with pytest.raises(NotImplementedError, match="no collectives for sparse tensors"):
        group.allreduce([uncoalesced().to("tpu")])


def test_gradients_pass_through_the_fallback():
    def run(values, x):
        attention = torch.sparse.softmax(from_values("coo", values), 1)
        y = torch.sparse.mm(attention, x) + torch.sparse.mm(from_values("csr", values), x, "amax")
        return y, *torch.autograd.grad(y.sin().sum(), (values, x))

    inputs = torch.randn(6, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    with falling_back("_sparse_softmax"):
        assert_close(run(*on("tpu", inputs)), run(*inputs))


@pytest.mark.long
def test_the_fallback_warns_once_at_the_users_line_or_is_forbidden(tmp_path):
    (path := tmp_path / "graph.py").write_text(
        "import torch\nx = torch.eye(2, device='tpu').to_sparse()\nx @ x.to_dense()\nx.sin(), x.sin()  # here\n"
    )
    script, line = f"import runpy; runpy.run_path({str(path)!r})", line_of("here", path)
    warned = run_python(script, PYTHONWARNINGS="always").stderr
    assert warned.count("runs on the CPU") == 1 and f"issued at {line}" in warned
    refused = run_python(script, check=False, TORCH_TPU_FALLBACK="error").stderr
    assert "aten::sin has no kernel for these sparse tensors" in refused and f"issued at {line}" in refused
