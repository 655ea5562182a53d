"""The checks of one OpInfo entry. Each raises AssertionError, or the device's own exception, if it fails."""

import contextlib
import functools
import random

import torch
from chipless import as_on_a_tpu, compile_for_v5e, compiled_programs
from helpers import flushing_denormals
from torch.utils._pytree import tree_leaves, tree_map_only

from sweep import extremes, large
from sweep.comparison import assert_same_metadata, assert_same_values, moved, to_double, to_tpu
from sweep.exceptions import CANONICAL, UNPREDICTABLE, WIDENED, is_predictable, is_specified


class Inapplicable(Exception):
    """The CPU refused every sample that was drawn."""


class FailedCases(AssertionError):
    """Its argument has a message for each case that failed, so that a known one hides no other."""


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def samples(op, dtype, count, seed, requires_grad=False, prefer=None):
    """Up to `count` of the entry's samples, every second one made non-contiguous."""
    torch.manual_seed(seed)
    chosen = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad, set_seed=False))
    chosen = (prefer and list(filter(prefer, chosen))) or chosen
    chosen = random.Random(f"{seed}{name_of(op)}").sample(chosen, min(count, len(chosen)))
    # These address their input's storage, which a non-contiguous copy changes.
    keeps_layout = op.name.startswith(("as_strided", "resize"))
    return [s.noncontiguous() if i % 2 and not keeps_layout else s for i, s in enumerate(chosen)]


def _arguments(op, sample, move):
    args, kwargs = moved(((sample.input, *sample.args), sample.kwargs), move)
    if op.name == "tensor_split":  # Its indices must be on the CPU, with any device.
        args = (args[0], *sample.args)
    return args, kwargs


def _copy(value):
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.new_empty(0).set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return (copy.conj() if value.is_conj() else copy).requires_grad_(value.requires_grad)


def _compare(op, chosen, call, strides=False, canonical=True):
    """Runs `call(sample, args, kwargs)` on both devices. No result is read until the end, to make one program."""
    pairs = []
    for sample in chosen:
        try:
            expected = call(sample, *_arguments(op, sample, _copy))
        except (RuntimeError, TypeError, ValueError, IndexError):
            continue  # The CPU has no answer to compare with.
        pairs.append((sample, call(sample, *_arguments(op, sample, to_tpu)), expected))

    if chosen and not pairs:
        raise Inapplicable

    canonicalize = CANONICAL.get(name_of(op)) if canonical else None
    for sample, actual, expected in pairs:

        def settled(result, sample=sample):
            return canonicalize(result, sample) if canonicalize else result

        try:
            assert_same_metadata(actual, expected, strides)
            if is_predictable(name_of(op), sample):
                assert_same_values(
                    settled(actual), settled(expected), lambda s=sample: settled(call(s, *_arguments(op, s, to_double)))
                )
        except AssertionError as error:
            raise AssertionError(f"{error}\non {sample.summary()}") from None
    torch.tpu.synchronize()


def _call(op, _sample, args, kwargs):
    x = args[0]
    if op.name in WIDENED and x.is_cpu and x.dtype in (torch.float16, torch.bfloat16):
        return op(x.float(), *args[1:], **kwargs).to(x.dtype)
    return op(*args, **kwargs)


def values(op, dtype, count, seed, strides=False):
    _compare(op, samples(op, dtype, count, seed), functools.partial(_call, op), strides)


def forms(op, dtype, count, seed):
    """The in-place and out= forms."""

    def in_place(_sample, args, kwargs):
        result = op.inplace_variant(*args, **kwargs)
        assert result is args[0], "the in-place form must return its input"
        return result

    def into_out(_sample, args, kwargs):
        out = tree_map_only(torch.Tensor, lambda t: t.new_empty(0), op(*args, **kwargs))
        op(*args, **kwargs, out=out if isinstance(out, torch.Tensor) else tuple(out))
        return out

    chosen = samples(op, dtype, count, seed)
    if op.inplace_variant:
        with contextlib.suppress(Inapplicable):
            _compare(op, [s for s in chosen if not s.broadcasts_input], in_place)
    if op.supports_out:
        _compare(op, chosen, into_out)


def _differentiate(function, seed, sample, args, kwargs):
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    results = tree_leaves(sample.output_process_fn_grad(function(*args, **kwargs)))
    results = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    # Multiples of 1/8, which every dtype holds exactly.
    generator = torch.Generator().manual_seed(seed)
    weights = [(torch.randint(1, 9, x.shape, generator=generator) / 8).to(x) for x in results]
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True)


def gradients(op, dtype, count, seed, function=None):
    chosen = samples(op, dtype, count, seed, requires_grad=True)
    _compare(op, chosen, functools.partial(_differentiate, function or op, seed), canonical=False)


def _compare_cases(op, cases):
    """Each case is a name, a sample, a call, and whether the result has a canonical form."""
    failures, is_compared = {}, False
    for case, sample, call, canonical in cases:
        try:
            try:
                _compare(op, [sample], call, canonical=canonical)
            except AssertionError:
                with flushing_denormals():
                    _compare(op, [sample], call, canonical=canonical)
        except Inapplicable:
            continue
        except Exception as error:
            finding = case if isinstance(error, AssertionError) else f"{case} raises"
            failures.setdefault(finding, f"{type(error).__name__}: {error}")
            with contextlib.suppress(Exception):  # The next case must not be blamed for the same work.
                torch.tpu.synchronize()
        is_compared = True
    if failures:
        raise FailedCases(failures)
    if not is_compared:
        raise Inapplicable


def extreme_values(op, dtype, count, seed, of_gradients=False):
    call = functools.partial(_differentiate, op, seed) if of_gradients else functools.partial(_call, op)
    cases = (
        (case, variant, call, not of_gradients)
        for sample in samples(op, dtype, count, seed, of_gradients, prefer=extremes.suits)
        for case in extremes.CASES
        for operand, variant in extremes.variants(sample, case)
        if is_specified(name_of(op), case, operand, of_gradients)
    )
    _compare_cases(op, cases)


def large_sizes(op, dtype, _count, seed):
    calls = {"values": functools.partial(_call, op)}
    if applies("gradients", op, dtype):
        calls["gradients"] = functools.partial(_differentiate, op, seed)
    cases = (
        (case, sample, call, case == "values")
        for case, call in calls.items()
        for sample in large.samples(op, name_of(op), dtype, seed, requires_grad=case == "gradients")
    )
    _compare_cases(op, cases)


def compiled(op, dtype, count, seed, dynamic=False):
    """The values and gradients of torch.compile on the device are those of eager mode on the CPU."""

    def function(*args, **kwargs):
        is_ours = any("tpu" in str(getattr(leaf, "device", leaf)) for leaf in tree_leaves((args, kwargs)))
        torch.compiler.reset()
        # The CPU's side goes through Dynamo too, which refuses a few calls on any device.
        return torch.compile(lambda: op.op(*args, **kwargs), dynamic=dynamic, backend="tpu" if is_ours else "eager")()

    _compare(op, samples(op, dtype, count, seed), lambda _, args, kwargs: function(*args, **kwargs))
    if applies("gradients", op, dtype):
        gradients(op, dtype, count, seed, function)


def errors(op, _dtype, _count, _seed):
    """The device raises the type of exception that the CPU raises."""
    for case in op.error_inputs("cpu"):
        sample = case.sample_input
        try:
            op(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:
            expected = error
        else:
            continue
        storages = {}

        def aliased(value, storages=storages):
            """Several of these errors are about tensors that share memory."""
            copy = to_tpu(value)
            if isinstance(value, torch.Tensor) and value.numel() and not value.requires_grad:
                storage = storages.setdefault(value.untyped_storage().data_ptr(), copy.untyped_storage())
                copy.set_(storage, value.storage_offset(), value.shape, value.stride())
            return copy

        try:
            args, kwargs = _arguments(op, sample, aliased)
            op(*args, **kwargs)
            torch.tpu.synchronize()
        except type(expected):
            continue
        except Exception as error:
            raise AssertionError(f"raised {error!r}, expected {expected!r}") from None
        raise AssertionError(f"raised nothing, expected {expected!r}")


def tpu_values(op, dtype, count, seed):
    """The values are right when ops are lowered, or fall back, as they do on a TPU."""
    with as_on_a_tpu():
        values(op, dtype, count, seed)


def v5e(op, dtype, count, seed):
    """The TPU compiler takes each program of `tpu_values`."""
    with compiled_programs() as programs:
        tpu_values(op, dtype, count, seed)
    for program in programs:
        compile_for_v5e(program)


CHECKS = {
    "values": values,
    "tpu_values": tpu_values,
    "v5e": v5e,
    "strides": functools.partial(values, strides=True),
    "forms": forms,
    "gradients": gradients,
    "compiled": compiled,
    "symbolic": functools.partial(compiled, dynamic=True),
    "errors": errors,
    "extremes": extreme_values,
    "extreme_gradients": functools.partial(extreme_values, of_gradients=True),
    "large": large_sizes,
}


def applies(check, op, dtype):
    # The jiterator's entries claim the CPU's dtypes, but run only on CUDA.
    if dtype not in op.supported_dtypes("cpu") or op.name.startswith("jiterator"):
        return False
    if check.startswith("extreme") and name_of(op) in UNPREDICTABLE:
        return False
    if check == "large":
        return large.builder(op, name_of(op)) is not None
    if check.endswith("gradients"):
        return op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    if check == "forms":
        return bool(op.inplace_variant or op.supports_out)
    return check != "errors" or op.error_inputs_func is not None
