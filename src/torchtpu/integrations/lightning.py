"""To Lightning, "tpu" means torch_xla, and any other accelerator's tensors are on the CPU or CUDA.

This can go when it has an accelerator for `torch.accelerator`. Where torch_xla has chips, nothing is changed.
"""

import importlib
import logging
import signal
from typing import Any

import torch

from torchtpu import tpu

VERSIONS = ("2.6",)


class _Devices:
    """What Lightning asks of an accelerator."""

    def setup_device(self, device: torch.device) -> None:
        tpu.set_device(device)

    def teardown(self) -> None:
        pass

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return tpu.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        count = tpu.device_count()
        if isinstance(devices, str):
            devices = [int(x) for x in devices.split(",") if x.strip()] if "," in devices else int(devices)
        chosen = list(range(count if devices == -1 else devices)) if isinstance(devices, int) else list(devices)
        if not chosen or len(set(chosen) & set(range(count))) < len(chosen):
            raise ValueError(f"expected some of the {count} tpu devices, each once, got devices={devices}")
        return chosen

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("tpu", index) for index in devices]

    auto_device_count = staticmethod(tpu.device_count)
    is_available = staticmethod(tpu.is_available)

    @staticmethod
    def name() -> str:
        return "tpu"


def _patch_connector(connector: Any, accelerator: type, single_device: Any) -> None:
    choose, initialize = connector._choose_auto_accelerator, connector._set_parallel_devices_and_init_accelerator
    choose_strategy, choose_precision = connector._choose_strategy, connector._check_and_init_precision

    def initialize_ours(self: Any) -> None:
        if self._accelerator_flag == "tpu":
            self._accelerator_flag = accelerator()
        initialize(self)

    def choose_our_strategy(self: Any) -> Any:
        chosen = choose_strategy(self)
        is_ours = isinstance(self.accelerator, accelerator) and isinstance(chosen, single_device)
        return single_device(self._parallel_devices[0]) if is_ours else chosen

    def choose_our_precision(self: Any) -> Any:
        chosen = choose_precision(self)
        if isinstance(self.accelerator, accelerator) and getattr(chosen, "device", None) == "cuda":
            return type(chosen)(chosen.precision, "tpu")
        return chosen

    connector._choose_auto_accelerator = staticmethod(lambda: "tpu" if choose() == "cpu" else choose())
    connector._set_parallel_devices_and_init_accelerator = initialize_ours
    connector._choose_strategy, connector._check_and_init_precision = choose_our_strategy, choose_our_precision


def _patch_ddp(strategy: Any, method: str) -> None:
    """Given device ids, it would make a CUDA stream."""
    device_ids = getattr(strategy, method)
    setattr(strategy, method, lambda self: None if self.root_device.type == "tpu" else device_ids(self))


def _patch_greeting(setup: Any) -> None:
    """It would say that no TPU is in use."""
    greet = setup._log_device_info

    def greet_ours(trainer: Any) -> None:
        if isinstance(trainer.accelerator, _Devices):
            logging.getLogger(setup.__name__).info("Using %d of the tpu devices", trainer.num_devices)
        else:
            greet(trainer)

    setup._log_device_info = greet_ours


def _patch_signals(connector: Any) -> None:
    """It resets every signal after a run, to what Python knew of it. libtpu's SIGPROF would then kill the process."""
    restore = connector.teardown

    def restore_changed(self: Any) -> None:
        handlers = self._original_handlers.items()
        self._original_handlers = {number: old for number, old in handlers if signal.getsignal(number) != old}
        restore(self)

    connector.teardown = restore_changed


def apply(module: Any) -> None:
    def part(name: str) -> Any:
        return importlib.import_module(f"{module.__name__}.{name}")

    if part("accelerators").XLAAccelerator.is_available():
        return
    # Under this module's names, so that a spawned process can unpickle it.
    name = "TpuAccelerator_" + module.__name__.replace(".", "_")
    accelerator = globals()[name] = type(name, (_Devices, part("accelerators").Accelerator), {"__module__": __name__})
    strategies, is_fabric = part("strategies"), module.__name__.endswith("fabric")
    connectors = part("connector" if is_fabric else "trainer.connectors.accelerator_connector")
    connector = connectors._Connector if is_fabric else connectors._AcceleratorConnector
    _patch_connector(connector, accelerator, strategies.SingleDeviceStrategy)
    _patch_ddp(strategies.DDPStrategy, "_determine_ddp_device_ids" if is_fabric else "determine_ddp_device_ids")
    if not is_fabric:
        _patch_greeting(part("trainer.setup"))
        _patch_signals(part("trainer.connectors.signal_connector")._SignalConnector)
