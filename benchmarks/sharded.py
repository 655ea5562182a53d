"""Language models under stock FSDP2, as scripts to rehearse: AdamW in float32, bfloat16 compute, 2,048 tokens a chip.

torchtpu rehearse --target v4-128 sharded.py gpt-1.3b|llama-7b|llama-70b [LAYERS]

It prints the host's time for each step, which includes that of the rehearsal's own notes.
"""

import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

TOKENS = 2048
MOST_SHARDS = 128  # A larger slice holds several replicas.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-1.3b": (
        "gpt_neox",
        {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 8192}
        | {"vocab_size": 50304, "use_parallel_residual": False},
    ),
    "llama-7b": ("llama", {}),
    "llama-70b": (
        "llama",
        {"hidden_size": 8192, "num_hidden_layers": 80, "num_attention_heads": 64, "intermediate_size": 28672}
        | {"num_key_value_heads": 8},
    ),
}


def trainer(name: str, layers: int | None = None) -> Callable[[], torch.Tensor]:
    kind, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **sizes | ({"num_hidden_layers": layers} if layers else {}))
    config.use_cache = False
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config)
    shards = math.gcd(dist.get_world_size(), MOST_SHARDS)
    shape = (dist.get_world_size() // shards, shards) if dist.get_world_size() > shards else (shards,)
    mesh = init_device_mesh("tpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for part in (*model.base_model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="tpu")
    with torch.no_grad():  # As if from a checkpoint.
        for tensor in (*(parameter.to_local() for parameter in model.parameters()), *model.buffers()):
            tensor.copy_(torch.empty(tensor.shape, dtype=tensor.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    ids = torch.randint(config.vocab_size, (1, TOKENS)).to("tpu")

    def step() -> torch.Tensor:
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group()
    run = trainer(sys.argv[1], *map(int, sys.argv[2:]))
    while True:
        start = time.thread_time()
        run().item()
        print(f"host: {(time.thread_time() - start) * 1e3:.1f} ms", flush=True)
