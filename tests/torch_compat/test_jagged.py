"""A jagged tensor still keeps its ragged dimension and its extreme lengths where we look for them."""

import torch

from torchtpu._torch_compat import jagged


def test_the_sequences_move_to_another_buffer():
    nested = torch.nested.nested_tensor_from_jagged(torch.zeros(5, 2, 3), torch.tensor([0, 2, 5]), max_seqlen=4)
    nested = nested.transpose(1, 2)
    assert jagged.ragged_dim(nested) == 1
    moved = jagged.with_values(nested, torch.ones(2, 8, 3))
    assert moved.shape == nested.shape and moved.values().sum() == 48 and moved._maybe_max_seqlen == 4
