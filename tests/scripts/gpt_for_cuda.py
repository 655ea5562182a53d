"""A small language model, trained as scripts for CUDA train one. It prints its losses and a sample, as JSON.

Given `cpu`, it takes the path that such scripts take without a GPU. Given `spawn`, it starts two ranks itself.
"""

import contextlib
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, STEPS = 16, 32, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = (
            nn.Embedding(WORDS, WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WORDS),
        )

    def forward(self, ids):
        x = self.words(ids)
        heads = self.mix(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.head(x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


def train(rank, ranks, store):
    device = f"cuda:{rank}" if torch.cuda.is_available() and "cpu" not in sys.argv else "cpu"
    on_gpu = "cuda" in device
    if on_gpu:
        torch.cuda.set_device(device)
    if ranks > 1:
        dist.init_process_group("nccl" if on_gpu else "gloo", store, rank=rank, world_size=ranks)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    plain = model = Model().cuda() if on_gpu else Model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.03, fused=next(model.parameters()).is_cuda)
    dtype = torch.float16 if "float16" in sys.argv else torch.bfloat16
    scaler = torch.amp.GradScaler("cuda", init_scale=256, enabled=on_gpu and dtype == torch.float16)
    model = torch.compile(model, disable="compile" not in sys.argv)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, device_ids=[rank] if on_gpu else None)

    report = {"losses": [], "fused": optimizer.defaults["fused"], "on_tpu": next(model.parameters()).is_tpu}
    for step in range(STEPS):
        if step == STEPS // 2:
            torch.tpu.reset_stats()
        ids = (torch.arange(9) + torch.arange(4)[:, None] * 4 + step + rank) % WORDS
        ids = ids.pin_memory().to(device, non_blocking=True) if on_gpu else ids
        with torch.autocast("cuda", dtype) if on_gpu else contextlib.nullcontext():
            logits = model(ids[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=True)
        report["losses"].append(loss.item())
    report |= {"dtype": str(logits.dtype), "steady": torch.tpu.stats()}
    report["sample"] = plain(torch.arange(8, device=device)[None]).argmax(-1)[0].tolist()
    if rank == 0:
        print(json.dumps(report))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    if "spawn" in sys.argv:
        torch.multiprocessing.spawn(train, (2, f"file://{os.path.abspath(sys.argv[-1])}"), nprocs=2)
    else:
        train(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), "env://")
