"""The OpInfo entries that are not compared value for value, each with its reason."""

import functools

# Not run, and counted as failures.
DENIED = {
    "sparse.sampled_addmm": "sparse layout",
    "sparse.mm.reduce": "sparse layout",
    "chalf": "XLA has no complex32",
}

# Their values are random or uninitialised, so only shapes, dtypes and strides are compared.
# test_random.py tests the distributions.
UNPREDICTABLE = {
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "normal.in_place",
    "normal.number_mean", "rand_like", "randint", "randint_like", "randn", "randn_like", "uniform",
    "nn.functional.alpha_dropout", "nn.functional.dropout", "nn.functional.dropout2d", "nn.functional.dropout3d",
    "nn.functional.feature_alpha_dropout.with_train", "nn.functional.fractional_max_pool2d",
    "nn.functional.fractional_max_pool3d", "nn.functional.rrelu", "pca_lowrank", "svd_lowrank",
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip


def is_predictable(name, sample):
    if name == "nn.functional.multi_head_attention_forward":
        return sample.args[9] == 0
    return name not in UNPREDICTABLE and not sample.kwargs.get("dropout_p")


def _values_at(dim_position, result, sample):
    """Among equal values the CPU's choice of index is arbitrary, so compare what the indices point to."""
    if sample.kwargs.get("stable"):
        return result
    values, indices = (x.cpu() for x in result)
    dim = sample.kwargs.get("dim", sample.args[dim_position] if len(sample.args) > dim_position else -1)
    source = sample.input.detach()
    picked = source.gather(dim, indices if indices.dim() == source.dim() else indices.unsqueeze(dim))
    return values, picked.reshape(indices.shape)


def _sorted_values_at(result, sample):
    is_sorted = len(sample.args) < 4 or sample.args[3]
    return [x if is_sorted else x.sort(sample.args[1]).values for x in _values_at(1, result, sample)]


def _recomposed(result, _sample):
    """An eigenvector's sign is arbitrary."""
    values, vectors = result
    return values, (vectors * values[..., None, :]) @ vectors.mH


# Results that have more than one right form, and how to bring them to one.
CANONICAL = {
    "topk": _sorted_values_at,
    "kthvalue": functools.partial(_values_at, 1),
    "mode": functools.partial(_values_at, 0),
    "sort": functools.partial(_values_at, 0),
    "linalg.eigh": _recomposed,
}
