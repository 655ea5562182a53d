"""The OpInfo entries that are not compared value for value, each with its reason."""

import functools
import re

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


# The CPU's result in half precision is infinite or NaN for ordinary matrices, so it computes these in float32.
WIDENED = {"matrix_exp"}

_FACTORING = (
    r"(linalg\.)?(cholesky|cond|det|eig|eigh|eigvals|eigvalsh|geqrf|inv|ldl|logdet|lstsq|lu|matrix_power|matrix_rank|"
    r"norm\.nuc|pinv|pinverse|qr|slogdet|solve|svd|svdvals|tensorinv|tensorsolve|triangular_solve)([._].*)?"
)
_NOT_FINITE = {"inf", "-inf", "all -inf", "nan"}
_NOT_SCALED = {"zeros", "ties", "large mean", *_NOT_FINITE}

# Extreme values that have no one right answer: the entries, the cases, and the floating-point operand, if only one.
_UNSPECIFIED = [
    (_FACTORING, _NOT_SCALED, None),  # LAPACK promises nothing for a matrix that is singular or not finite.
    ("byte|char|short|int|long", {"huge", *_NOT_FINITE}, None),  # C++ leaves such a cast undefined...
    (".*grid_sample.*", {"huge", *_NOT_FINITE}, 1),  # ...and the CPU makes one of each position, and may crash.
    ("searchsorted", _NOT_FINITE, 0),  # The sequence would not be sorted.
    ("bucketize", _NOT_FINITE, 1),
    ("mode|unique", {"nan"}, None),  # The CPU sorts by `<`, which is then no order.
    (".*_polynomial_.*", {"nan"}, 0),  # The CPU returns a variable that it never set.
    (".*_polynomial_.*", {"huge", "large mean", *_NOT_FINITE}, 1),  # The degree is an integer, and a loop's length.
]
# The gradient goes to whichever of several equal elements was chosen.
_UNSPECIFIED_GRADIENTS = [("topk|kthvalue|mode|m?sort|(nan)?(median|quantile)", _NOT_SCALED, None)]


def is_specified(name, case, operand, of_gradients):
    rules = _UNSPECIFIED + _UNSPECIFIED_GRADIENTS * of_gradients
    return not any(
        re.fullmatch(names, name) and case in cases and only in (None, operand) for names, cases, only in rules
    )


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
