"""Trainer's checkpoints keep the random state of a fixed list of devices. This can go when it asks the accelerator."""

from pathlib import Path
from typing import Any

import torch

from torchtpu import tpu

VERSIONS = ("5",)


def _file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_tpu_{trainer.args.process_index}.pth")


def apply(module: Any) -> None:
    save, load = module.Trainer._save_rng_state, module.Trainer._load_rng_state

    def save_ours(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "tpu":
            torch.save(tpu.get_rng_state(self.args.device), _file(self, output_dir))

    def load_ours(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if checkpoint and self.args.device.type == "tpu" and _file(self, checkpoint).exists():
            tpu.set_rng_state(torch.load(_file(self, checkpoint), weights_only=True), self.args.device)

    module.Trainer._save_rng_state, module.Trainer._load_rng_state = save_ours, load_ours
