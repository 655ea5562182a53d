"""The OpInfo entries that are not compared value for value, each with its reason."""

# Not run, and counted as failures.
DENIED = {
    "sparse.sampled_addmm": "sparse layout",
    "sparse.mm.reduce": "sparse layout",
    "to_sparse": "sparse layout",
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


def _values_at(result, sample):
    """Among equal values the CPU's choice of index is arbitrary, so compare what the indices point to."""
    values, indices = result
    dim = sample.kwargs.get("dim", sample.args[1] if len(sample.args) > 1 else -1)
    source = sample.input.detach().cpu()
    picked = indices.cpu() if indices.dim() == source.dim() else indices.cpu().unsqueeze(dim)
    return values, source.gather(dim, picked).reshape(indices.shape)


def _sorted_values_at(result, sample):
    values, picked = _values_at(result, sample)
    dim = sample.args[1] if len(sample.args) > 1 else -1
    is_sorted = len(sample.args) < 4 or sample.args[3]
    return (values, picked) if is_sorted else (values.cpu().sort(dim).values, picked.sort(dim).values)


def _recomposed(result, _sample):
    """An eigenvector's sign is arbitrary."""
    values, vectors = result
    return values, (vectors * values[..., None, :]) @ vectors.mH


# Results that have more than one right form, and how to bring them to one.
CANONICAL = {"topk": _sorted_values_at, "kthvalue": _values_at, "linalg.eigh": _recomposed}
