"""Four well-known models, built from their configurations with no download, as scripts to rehearse.

torchtpu rehearse --target v5e-1,v5p-2,v6e-1 models.py resnet50|bert-large|llama-7b|sdxl
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import workloads

Step = Callable[[], torch.Tensor]


def uploaded(model: torch.nn.Module) -> Any:
    """A model from the meta device, as if loaded from a checkpoint. The pages of its weights are never touched."""
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.zero_()
    return model.to("tpu")


def resnet50() -> Step:
    """Training at batch 128 on 224 by 224 images, channels first, under bfloat16 autocast."""
    model, (images, labels) = workloads.build("resnet", "full")
    return workloads.trainer("resnet", model.to("tpu"), (images.to("tpu"), labels.to("tpu")), mixed=True)


def bert_large() -> Step:
    """Fine-tuning with dropout and AdamW at batch 16 and length 128, under bfloat16 autocast."""
    import transformers

    sizes: Any = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    with torch.device("meta"):
        model = uploaded(transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)))
    ids, labels = torch.randint(30522, (16, 128)).to("tpu"), torch.randint(2, (16,)).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)

    def step() -> torch.Tensor:
        with torch.autocast("tpu", torch.bfloat16):
            loss = model(ids, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def llama_7b() -> Step:
    """The next token after a prompt of 1,024, in bfloat16."""
    import transformers

    with torch.device("tpu"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(), dtype=torch.bfloat16).eval()
        ids = torch.randint(32000, (1, 1024))
    return torch.no_grad()(lambda: model(ids, logits_to_keep=1).logits.argmax())


def sdxl() -> Step:
    """One denoising step of the UNet at batch 4, for images of 1,024 by 1,024, in bfloat16."""
    import diffusers

    unet: Any = diffusers.UNet2DConditionModel
    with torch.device("meta"):
        model = unet(
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            transformer_layers_per_block=(1, 2, 10),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
    model = uploaded(model.bfloat16())
    shapes = (4, 4, 128, 128), (4,), (4, 77, 2048), (4, 1280), (4, 6)
    latents, times, text, pooled, sizes = (torch.randn(shape).bfloat16().to("tpu") for shape in shapes)
    extra = {"text_embeds": pooled, "time_ids": sizes}
    return torch.no_grad()(lambda: model(latents, times, text, added_cond_kwargs=extra).sample.mean())


if __name__ == "__main__":
    run = {"resnet50": resnet50, "bert-large": bert_large, "llama-7b": llama_7b, "sdxl": sdxl}[sys.argv[1]]()
    torch.get_device_module("tpu").synchronize()
    while True:
        run().item()
