"""Samples of reductions and products that are long enough for a narrow or a serial sum to show."""

import torch
from torch.testing._internal.opinfo.core import ReductionOpInfo, SampleInput

LONG = 2**18 + 5
SIDE = 2**13 + 3  # For a product whose other sides are not tiny.


class _Maker:
    """Its values have one sign, so that rounding errors add up and nothing cancels."""

    def __init__(self, dtype, requires_grad):
        self._dtype, self._requires_grad = dtype, requires_grad

    def __call__(self, *shape, low=0.05, high=0.25, constant=False):
        values = torch.empty(shape).uniform_(low, high).to(self._dtype)
        return values.requires_grad_(self._requires_grad and not constant)

    def near_one(self, *shape):
        return self(*shape, low=0.999, high=1.001)


def _labels(count, classes):
    return torch.randint(classes, (count,))


def _along_each(make, *args, **kwargs):
    return [SampleInput(make(LONG, 2), *args, dim=0, **kwargs), SampleInput(make(2, LONG), *args, dim=1, **kwargs)]


def _one(*args, **kwargs):
    return [SampleInput(*args, **kwargs)]


_TABLE = {
    "cumsum logcumsumexp logsumexp softmax log_softmax var_mean std_mean aminmax cummax max.reduction_with_dim "
    "min.reduction_with_dim nn.functional.normalize trapezoid": _along_each,
    "prod cumprod": lambda m: _along_each(m.near_one),
    "norm linalg.norm max.reduction_no_dim median": lambda m: _one(m(LONG)),
    "sum_to_size": lambda m: _one(m(LONG, 2), (1, 2)),
    "add mul": lambda m: _one(m(LONG, 2), m(2)),
    "dot vdot inner linalg.vecdot dist nn.functional.mse_loss nn.functional.l1_loss nn.functional.smooth_l1_loss "
    "nn.functional.huber_loss nn.functional.soft_margin_loss": lambda m: _one(m(LONG), m(LONG)),
    "nn.functional.binary_cross_entropy nn.functional.binary_cross_entropy_with_logits nn.functional.kl_div": (
        lambda m: _one(m(LONG), m(LONG, constant=True))
    ),
    "nn.functional.cosine_similarity nn.functional.pairwise_distance cdist": lambda m: _one(m(2, LONG), m(2, LONG)),
    "nn.functional.cross_entropy nn.functional.nll_loss": (
        lambda m: _one(m(LONG, 3), _labels(LONG, 3)) + _one(m(3, LONG), _labels(3, LONG))
    ),
    "mm matmul": lambda m: _one(m(2, LONG), m(LONG, 3)) + _one(m(33, SIDE), m(SIDE, 65)),
    "mv": lambda m: _one(m(3, LONG), m(LONG)),
    "addmv": lambda m: _one(m(3), m(3, LONG), m(LONG)),
    "addmm": lambda m: _one(m(65), m(33, SIDE), m(SIDE, 65)),
    "bmm": lambda m: _one(m(2, 1, LONG), m(2, LONG, 1)) + _one(m(2, 17, SIDE), m(2, SIDE, 9)),
    "baddbmm addbmm": lambda m: _one(m(17, 9), m(2, 17, SIDE), m(2, SIDE, 9)),
    "einsum": lambda m: _one([m(LONG, 2), m(LONG, 2)], "ij,ij->j"),
    "cov": lambda m: _one(m(2, LONG)),
    "nn.functional.linear": lambda m: _one(m(33, SIDE), m(65, SIDE), m(65)) + _one(m(LONG, 2), m(3, 2), m(3)),
    "nn.functional.conv1d": lambda m: _one(m(1, SIDE, 5), m(2, SIDE, 3), m(2)),
    "nn.functional.conv2d nn.functional.conv_transpose2d": lambda m: _one(m(4, 2, 128, 128), m(2, 2, 3, 3), m(2)),
    "nn.functional.scaled_dot_product_attention": lambda m: _one(m(1, 2, 3, 8), m(1, 2, SIDE, 8), m(1, 2, SIDE, 8)),
    "nn.functional.layer_norm": lambda m: _one(m(2, LONG), (LONG,)) + _one(m(SIDE, 8), (8,), m(8), m(8)),
    "nn.functional.rms_norm": lambda m: _one(m(2, LONG), (LONG,)) + _one(m(SIDE, 8), (8,), m(8)),
    "nn.functional.group_norm": lambda m: _one(m(1, 2, LONG), 1, m(2), m(2)),
    "nn.functional.batch_norm": lambda m: _one(m(4, 2, 256, 256), None, None, m(2), m(2), training=True),
    "nn.functional.adaptive_avg_pool2d": lambda m: _one(m(1, 2, 512, 512), (1, 2)),
    "nn.functional.avg_pool2d": lambda m: _one(m(1, 2, 256, 256), 128),
    "nn.functional.embedding": lambda m: _one(m(3, 4), _labels(SIDE, 3)),
    "nn.functional.embedding_bag": lambda m: _one(m(3, 4), _labels(SIDE, 3)[None]),
    "index_add": lambda m: _one(m(3, 2), 0, _labels(SIDE, 3), m(SIDE, 2)),
    "scatter_add": lambda m: _one(m(3), 0, _labels(SIDE, 3), m(SIDE)),
    "index_select gather": lambda m: _one(m(3), 0, _labels(SIDE, 3)),
}
_BY_NAME = {name: build for names, build in _TABLE.items() for name in names.split()}


def builder(op, name):
    """The function that gives the entry's large samples, if it has any."""
    # The masked reductions are the plain ones behind a `where`.
    is_reduction = isinstance(op, ReductionOpInfo) and not name.startswith("masked.")
    return _BY_NAME.get(name, _along_each if is_reduction else None)


def samples(op, name, dtype, seed, requires_grad):
    torch.manual_seed(seed)
    return builder(op, name)(_Maker(dtype, requires_grad))
