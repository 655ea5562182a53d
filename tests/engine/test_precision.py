"""PyTorch's settings for TF32, old and new and in any mix, decide the precision of products and convolutions."""

import re

import pytest
import torch
import torch.nn.functional as F
from chipless import compiled_programs
from torch import backends

from torchtpu import _C

SETTINGS = {
    "allow": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "forbid": lambda: setattr(backends.cuda.matmul, "allow_tf32", False),
    "matmul=tf32": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "matmul=ieee": lambda: setattr(backends.cuda.matmul, "fp32_precision", "ieee"),
    "all=tf32": lambda: setattr(backends, "fp32_precision", "tf32"),
    "conv=ieee": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
    "cudnn-forbids": lambda: setattr(backends.cudnn, "allow_tf32", False),
    "highest": lambda: torch.set_float32_matmul_precision("highest"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "for-cuda": lambda: _C.set_convolutions_follow_cudnn(True),
}


@pytest.fixture(autouse=True)
def defaults():
    def restore():
        torch.set_float32_matmul_precision("highest")
        backends.fp32_precision = backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
        backends.cudnn.allow_tf32 = True
        _C.set_convolutions_follow_cudnn(False)

    with backends.__allow_nonbracketed_mutation():  # PyTorch's test databases freeze the flags as they load.
        restore()
        yield
        restore()


def both(x):
    return F.conv1d(x @ x, x)


def levels(function, dtype=torch.float32):
    """Those of the products and of the convolutions, in both passes."""
    x = torch.ones(3, 3, 3, dtype=dtype).to("tpu").requires_grad_()
    with compiled_programs() as programs:
        function(x).square().sum().backward()
        x.grad.cpu()
    found = (re.findall(rf"stablehlo\.{op}.*<precision (\w+)>", "".join(programs)) for op in ("dot", "convolution"))
    return tuple(" ".join(sorted(set(names))) for names in found)


@pytest.mark.parametrize(
    ("settings", "product", "convolution"),
    [
        ("", "HIGHEST", "HIGHEST"),
        ("allow", "HIGH", "HIGH"),
        ("allow forbid", "HIGHEST", "HIGHEST"),
        ("matmul=tf32", "HIGH", "HIGH"),
        ("all=tf32", "HIGH", "HIGH"),
        ("all=tf32 matmul=ieee", "HIGHEST", "HIGHEST"),
        ("high forbid", "HIGHEST", "HIGHEST"),
        ("highest allow", "HIGH", "HIGH"),
        ("allow highest", "HIGHEST", "HIGHEST"),
        ("medium", "DEFAULT", "DEFAULT"),
        ("allow medium", "DEFAULT", "DEFAULT"),
        ("medium forbid", "HIGHEST", "HIGHEST"),
        ("medium cudnn-forbids", "DEFAULT", "HIGHEST"),
        ("allow conv=ieee", "HIGH", "HIGHEST"),
        ("for-cuda", "HIGHEST", "HIGH"),
        ("for-cuda medium", "DEFAULT", "HIGH"),
        ("for-cuda allow cudnn-forbids", "HIGH", "HIGHEST"),
    ],
)
def test_settings_reach_the_program(settings, product, convolution):
    for setting in settings.split():
        SETTINGS[setting]()
    assert levels(both) == (product, convolution)


def test_a_compiled_function_follows_each_change():
    function = torch.compile(both, backend="tpu")
    assert levels(function) == ("HIGHEST", "HIGHEST")
    for setting, expected in {
        "high": ("HIGH", "HIGH"),
        "forbid": ("HIGHEST", "HIGHEST"),
        "for-cuda": ("HIGHEST", "HIGH"),
        "matmul=tf32": ("HIGH", "HIGH"),
        "conv=ieee": ("HIGH", "HIGHEST"),
    }.items():
        SETTINGS[setting]()
        assert levels(function) == expected, setting


def test_our_own_setting_overrides_all():
    for setting in ("for-cuda", "forbid", "cudnn-forbids"):
        SETTINGS[setting]()
    with torch.tpu.precision(torch.tpu.Precision.DEFAULT):
        assert levels(both) == ("DEFAULT", "DEFAULT")


def test_float64_keeps_its_digits():
    for setting in ("for-cuda", "allow"):
        SETTINGS[setting]()
    assert levels(both, torch.float64) == ("HIGHEST", "HIGHEST")
