"""What a jagged nested tensor knows besides its values, offsets and lengths."""

from typing import Any

import torch
from torch import Tensor


def ragged_dim(nested: Any) -> int:
    """The dimension of `nested.values()` along which its sequences lie."""
    return nested._ragged_idx - 1


def with_values(nested: Any, values: Tensor) -> Tensor:
    """The same sequences in another buffer. Their extreme lengths, where known, are kept to save a host read."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )
