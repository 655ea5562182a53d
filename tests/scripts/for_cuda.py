"""A script for CUDA. It runs only once docs/porting.md has been applied to it."""

import os

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

assert torch.cuda.is_available()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
torch.backends.cuda.matmul.allow_tf32 = True
torch.manual_seed(0)

sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlamaConfig(**sizes)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
model = torch.nn.parallel.DistributedDataParallel(model.cuda())
optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01, fused=True), torch.cuda.amp.GradScaler()

losses = []
for ids in torch.utils.data.DataLoader(torch.arange(16).repeat(20, 1), 2, pin_memory=True):
    ids = ids.to("cuda", non_blocking=True)
    with torch.cuda.amp.autocast(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        loss = model(ids, labels=ids).loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    losses.append(loss.item())
torch.cuda.synchronize()
assert losses[-1] < losses[0] / 2 and torch.cuda.max_memory_allocated() > 0
