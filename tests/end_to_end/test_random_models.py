"""A few of the random models. `make test-models` runs thousands."""

import pytest
import torch
from random_models.judge import Judge
from random_models.model import Model
from random_models.ways import WAYS, check

# Each of these has found a fault.
FINDERS = [229, 459, 1502, 3933]


@pytest.mark.filterwarnings("ignore:a loop keeps compiling")
@pytest.mark.parametrize("seed", [*range(24), *FINDERS])
def test_a_random_model_keeps_the_cpus_answers(seed):
    check(seed, ["FUSED", WAYS[1 + seed % 3]])


FAULTS = {
    "a NaN": lambda x: x.index_fill(0, torch.tensor(0), torch.nan),
    "an infinity": lambda x: x.index_fill(0, torch.tensor(0), torch.inf),
    "a hidden NaN": lambda x: x.nan_to_num(0, torch.inf, -torch.inf),
    "an error of a thousandth": lambda x: x * 1.001,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_judge_refuses(fault):
    model = Model(2)
    model.buffers[0][-500] = torch.nan
    judge = Judge(model)
    with pytest.raises(AssertionError, match="output in step 0"):
        judge.verdict("output in step 0", FAULTS[fault](judge.expected["output in step 0"]))
