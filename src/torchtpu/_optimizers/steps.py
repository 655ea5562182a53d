"""Tells the engine where each optimizer step begins and ends. It treats consecutive steps of several as one."""

import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchtpu import _C
from torchtpu._torch_compat import hidden_from_dynamo

_stepped: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def install() -> None:
    register_optimizer_step_pre_hook(hidden_from_dynamo(_begin_step))
    register_optimizer_step_post_hook(hidden_from_dynamo(_end_step))


def _begin_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
    if not torch.compiler.is_compiling():
        is_first = optimizer not in _stepped
        _stepped.add(optimizer)
        _C.begin_step(is_first and not optimizer.state)


def _end_step(*_arguments: object) -> None:
    if not torch.compiler.is_compiling():
        _C.end_step()
