"""vLLM's attention layers, over the paged cache."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from torchtpu._kernels import paged

_MOST_PAGES = 512  # Of a sequence. The kernel keeps all sequences' page numbers in its scalar memory.


class PagedLayer(AttentionImpl[paged.Paging]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **others: Any,
    ) -> None:
        others |= {"ALiBi": alibi_slopes, "a shared cache": kv_sharing_target_layer_name}
        refused = [name for name, value in others.items() if value is not None]
        if refused or attn_type != AttentionType.DECODER:
            raise ValueError(f"on the tpu device, vLLM does not support attention with {refused or attn_type}")
        self.num_heads, self.head_size, self.scale, self.kv_cache_dtype = num_heads, head_size, scale, kv_cache_dtype
        self._attend = paged.Attention(num_kv_heads, float(scale), sliding_window, logits_soft_cap or None)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: paged.Paging,
        output: Tensor,
        **_scales: None,
    ) -> Tensor:
        paged.store(kv_cache, key, value, attn_metadata)
        return output.copy_(self._attend(query, kv_cache, attn_metadata))


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedLayer]:
        return PagedLayer

    @staticmethod
    def get_builder_cls() -> None:
        """The runner lays out its batches itself."""

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        longest = get_current_vllm_config().model_config.max_model_len
        return max(default_block_size, (1 << (longest - 1).bit_length()) // _MOST_PAGES)
