"""Lightning's Trainer and Fabric, with `accelerator="tpu"`."""

import faulthandler
import re
import signal
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from helpers import assert_close, run_command
from scripts import lightning_on_ranks
from scripts.lightning_on_ranks import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

BFLOAT16 = {"rtol": 0, "atol": 2e-3}  # Five steps move the weights by about 0.1.


@pytest.mark.parametrize("way", ["trainer", "fabric"])
def test_one_device_trains_like_the_cpu(way):
    assert_close(train(way, 1), train(way, 1, "cpu"), **BFLOAT16)


@pytest.mark.parametrize("way", ["trainer", pytest.param("fabric", marks=pytest.mark.long)])
def test_two_devices_train_like_one_cpu(way, tmp_path):
    run_command([sys.executable, lightning_on_ranks.__file__, way, "2", tmp_path / "weights.pt"])
    assert_close(torch.load(tmp_path / "weights.pt"), train(way, 1, "cpu"), **BFLOAT16)


def assert_a_run_leaves_signals_alone():
    def handled():
        return re.findall("Sig(?:Ign|Cgt).*", Path("/proc/self/status").read_text())

    before = handled()
    train("trainer", 1, "cpu")
    assert handled() == before


def test_a_signal_that_native_code_handles_is_left_alone():
    faulthandler.register(signal.SIGVTALRM, sys.__stderr__)  # The module `signal` does not learn of this.
    try:
        assert_a_run_leaves_signals_alone()
    finally:
        faulthandler.unregister(signal.SIGVTALRM)


@pytest.mark.libtpu
def test_libtpus_signals_are_left_alone():
    with torch.tpu.rehearse("v5e"):
        torch.ones(2, device="tpu").sum().item()
    assert_a_run_leaves_signals_alone()


@pytest.mark.parametrize("make", [lightning.Trainer, lightning.Fabric, pytorch_lightning.Trainer])
def test_the_choice_of_devices(make):
    assert make(devices=[1]).strategy.root_device == torch.device("tpu", 1)
    assert make(accelerator="cpu").strategy.root_device.type == "cpu"
    with pytest.raises(ValueError, match="the 2 tpu devices"):
        make(accelerator="tpu", devices=3)
