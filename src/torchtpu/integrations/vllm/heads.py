"""Gives a Llama heads of zeros, where its own do not divide among the ranks and vLLM would refuse it."""

import functools
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_MODEL_TYPES = ("llama", "mistral")


@functools.cache
def pad_configurations() -> None:
    from vllm.config import ModelConfig

    verify = ModelConfig.verify_with_parallel_config

    def pad_and_verify(self: Any, parallel: Any) -> None:
        config, ranks = self.hf_text_config, parallel.tensor_parallel_size
        if config.model_type in _MODEL_TYPES:
            shared, group = config.num_key_value_heads, config.num_attention_heads // config.num_key_value_heads
            if shared % ranks and (ranks % shared or shared * group % ranks):
                config.head_dim, config.has_spare_heads = self.get_head_size(), True
                config.num_key_value_heads = shared + -shared % ranks
                config.num_attention_heads = config.num_key_value_heads * group
                self.model_arch_config = self.get_model_arch_config()
        verify(self, parallel)

    ModelConfig.verify_with_parallel_config = pad_and_verify


def pad_weights(loader: Any, config: Any) -> None:
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    rows, given = {"q_proj": queries, "k_proj": keys, "v_proj": keys}, loader.get_all_weights

    def padded(*arguments: Any) -> Iterator[tuple[str, Tensor]]:
        for name, weight in given(*arguments):
            layer = name.rpartition(".")[0].rpartition(".")[2]
            if layer in rows:
                weight = F.pad(weight, (0, 0) * (weight.dim() - 1) + (0, rows[layer] - len(weight)))
            elif name.endswith("o_proj.weight"):
                weight = F.pad(weight, (0, queries - weight.size(1)))
            yield name, weight

    loader.get_all_weights = padded
