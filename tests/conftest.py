import environment  # noqa: F401
import pytest
import torch

pytest.register_assert_rewrite("helpers")


@pytest.fixture(params=["DEBUG", "STRICT", "FUSED"])
def mode(request):
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode[request.param]):
        yield torch.tpu.eager_mode


@pytest.fixture(autouse=True)
def clean_device():
    """A test starts with fixed seeds and zero counts, and must not end with a fallback or an unraised error."""
    torch.manual_seed(0)
    torch.tpu.reset_stats()
    yield
    torch.tpu.synchronize()
    assert torch.tpu.stats()["fallbacks"] == {}


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=500, help="how many inputs each fuzzer tries")


@pytest.fixture
def rounds(request):
    return request.config.getoption("rounds")
