"""What the models are made of. Each layer maps two arrays over (batch, position, feature) to a third."""

import torch
import torch.nn.functional as F


def last(reduce):
    return lambda x: reduce(x, -1, keepdim=True)


def heads(x):
    return x.unflatten(2, (-1, 16)).transpose(1, 2)


def attend(q, k, v, **options):
    if q.is_cpu:  # Strided features would get the math backend, which lets a NaN through the causal mask.
        q, k, v = (x if x.stride(2) == 1 else x.contiguous() for x in (q, k, v))
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), **options).transpose(1, 2).flatten(2)


def attend_by_hand(x, y, given):
    scores = (heads(x) @ heads(y).mT).masked_fill(~given.visible, -(torch.finfo(x.dtype).max ** 0.5)) * 0.3
    return (scores.softmax(-1) @ heads(y)).transpose(1, 2).flatten(2)


def on_images(change):
    """Applies `change` over (batch, feature, height, width)."""
    return lambda x, y, given: change(x.mT.unflatten(2, (4, -1)), given).flatten(2).mT


def normalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def batch_norm(x, given):
    result = F.batch_norm(x, None, None, given.gain, given.bias, training=True)
    if x.is_cpu:  # For a batch of one, PyTorch's kernel can read a channels-last gradient as if it were contiguous.
        result.register_hook(lambda grad: grad.clone(memory_format=torch.contiguous_format))
    return result


def written(x, y, given):
    x = x.clone()
    x[:, 1:, ::2] = y[:, :-1, 1::2]
    return x


POINTWISE = {
    "add": lambda x, y, given: x + y,
    "subtract": lambda x, y, given: x - y,
    "multiply": lambda x, y, given: x * y,
    "divide": lambda x, y, given: x / y,
    "shift": lambda x, y, given: x + given.numbers[0],
    "shift back": lambda x, y, given: x - given.numbers[0],
    "scale": lambda x, y, given: x * given.numbers[1],
    "scale back": lambda x, y, given: x / given.numbers[1],
    "gain": lambda x, y, given: x * given.gain,
    "mask": lambda x, y, given: x * (y > 0),
    "where": lambda x, y, given: torch.where(x.abs() >= 0, x, y),
    "maximum": lambda x, y, given: torch.maximum(x, y),
    "clamp": lambda x, y, given: x.clamp(-3, 3),
    "square": lambda x, y, given: x * x,
    "root": lambda x, y, given: x.abs().sqrt(),
    "inverse root": lambda x, y, given: (x * x + 1e-3).rsqrt(),
    "power": lambda x, y, given: x.abs() ** 1.5,
    "exp": lambda x, y, given: x.exp(),
    "log": lambda x, y, given: x.abs().log(),
    "relu": lambda x, y, given: x.relu(),
    "gelu": lambda x, y, given: F.gelu(x),
    "silu": lambda x, y, given: F.silu(x) * y,
    "sigmoid": lambda x, y, given: x.sigmoid(),
    "tanh": lambda x, y, given: x.tanh(),
    "softplus": lambda x, y, given: F.softplus(x),
    "write": written,
    "roll": lambda x, y, given: torch.cat([x[:, 3:], y[:, :3]], 1),
}

REDUCING = {
    "center": lambda x, y, given: x - last(torch.mean)(x),
    "lower": lambda x, y, given: (x - last(torch.amin)(x)).sqrt(),
    "by peak": lambda x, y, given: x / last(torch.amax)(x.abs()),
    "by spread": lambda x, y, given: x / last(torch.std)(x),
    "by length": lambda x, y, given: F.normalize(x, dim=-1, eps=1e-4),
    "total": lambda x, y, given: y + x.mean(),
    "columns": lambda x, y, given: y * x.sum((0, 1)),
    "shares": lambda x, y, given: normalized(x.exp()),
    "softmax": lambda x, y, given: x.softmax(-1),
    "log softmax": lambda x, y, given: x.log_softmax(1),
    "log sum": lambda x, y, given: y - last(torch.logsumexp)(x),
    "running sum": lambda x, y, given: x.cumsum(1),
    "layer norm": lambda x, y, given: F.layer_norm(x, x.shape[2:], given.gain, given.bias),
    "rms norm": lambda x, y, given: F.rms_norm(x, x.shape[2:], given.gain, 1e-5),
    "group norm": on_images(lambda x, given: F.group_norm(x.contiguous(), 2, given.gain, given.bias)),
    "batch norm": on_images(batch_norm),
    "max pool": on_images(lambda x, given: F.max_pool2d(x, 3, 1, 1)),
    "average pool": on_images(lambda x, given: F.avg_pool2d(x, 3, 1, 1)),
}

PRODUCTS = {
    "linear": lambda x, y, given: F.linear(x, given.matrix, given.bias),
    "matmul": lambda x, y, given: x @ given.matrix,
    "gram": lambda x, y, given: y @ (x.mT @ x / x.size(1)),
    "vector": lambda x, y, given: y + (x @ given.gain)[..., None],
    "dot": lambda x, y, given: y * (x.flatten().dot(x.flatten()) / x.numel()),
    "convolution": on_images(lambda x, given: F.conv2d(x, given.kernel, given.bias, padding=1, groups=x.size(1) // 8)),
    "attention": lambda x, y, given: attend(x, y, y),
    "causal attention": lambda x, y, given: attend(y, x, x, is_causal=True),
    "masked attention": lambda x, y, given: attend(x, x, y, attn_mask=given.visible),
    "attention by hand": attend_by_hand,
}

LAYERS = POINTWISE | REDUCING | PRODUCTS
