"""What padding costs: a padded program's time and TPU cycles beside those of the exact one, at sizes within a bucket.

python shapes.py [time] [cycles] [training|prompt|batch|image|video ...]
"""

import os
import statistics
import sys
import timeit
from collections.abc import Callable
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TORCH_TPU_FALLBACK="error")

import diffusers
import torch
import transformers

from torchtpu import _C

ROUNDS = 5  # A shared machine's speed drifts, so the two programs take turns.
tpu = torch.get_device_module("tpu")
Run = Callable[[int], object]


def training() -> Run:
    sizes: Any = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 1, "num_attention_heads": 4}
    model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())

    def step(length: int) -> float:
        ids = torch.randint(4096, (8, length)).to("tpu")
        mask = (torch.arange(length) < length - torch.arange(8)[:, None]).long().to("tpu")
        with torch.autocast("tpu", torch.bfloat16):
            loss = model(ids, mask, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def pipeline(varying: str) -> Run:
    """Two steps of a small Stable Diffusion, and its decoder."""
    library: Any = diffusers
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "block_out_channels": (32, 64)}
    blocks |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")}
    unet = library.UNet2DConditionModel(**blocks, layers_per_block=1, cross_attention_dim=32, sample_size=64)
    vae = library.AutoencoderKL(block_out_channels=(32,), latent_channels=4)
    scheduler = library.DDIMScheduler(steps_offset=1, clip_sample=False)
    whole = library.StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False).to("tpu")
    whole.set_progress_bar_config(disable=True)

    def draw(size: int) -> object:
        sizes = {"prompt": 20, "batch": 2, "image": 16} | {varying: size}
        text = torch.randn(sizes["batch"], sizes["prompt"], 32).to("tpu")
        options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
        return whole(prompt_embeds=text, height=sizes["image"], width=sizes["image"], **options).images.cpu()

    return draw


def video() -> Run:
    library: Any = diffusers
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "in_channels": 4, "norm_num_groups": 2}
    front, middle = torch.nn.Conv3d(4, 4, 3, padding=1), library.TransformerTemporalModel(**sizes)
    torch.nn.ModuleList([front, middle]).to("tpu").requires_grad_(False)

    def run(frames: int) -> object:
        clip = front(torch.randn(1, 4, frames, 24, 24).to("tpu"))
        return middle(clip.transpose(1, 2).flatten(0, 1), num_frames=frames).sample.cpu()

    return run


# Two sizes to learn from, and some to measure. The last is near its bucket's bound.
CASES: dict[str, tuple[Callable[[], Run], tuple[int, int], tuple[int, ...]]] = {
    "training": (training, (21, 43), (29, 70, 110, 150, 190, 230)),
    "prompt": (lambda: pipeline("prompt"), (35, 37), (41, 51, 63)),
    "batch": (lambda: pipeline("batch"), (9, 10), (11, 13, 15)),
    "image": (lambda: pipeline("image"), (40, 48), (56, 64)),
    "video": (video, (17, 18), (21, 26, 31)),
}


def seconds(run: Run, lessons: tuple[int, ...], size: int) -> float:
    _C.forget_programs()
    for lesson in lessons:
        run(lesson)
    return min(timeit.repeat(lambda: run(size), "gc.enable()", number=1, repeat=4))


def cycles(make: Callable[[], Run], lessons: tuple[int, ...], size: int) -> float:
    with tpu.rehearse("v5e-1", run=True) as report:
        run = make()
        for each in (*lessons, size):
            for _ in range(2):
                report.clear()
                run(each)
        launches = {program: program.launches for program in report.programs}
        report.clear()
    return sum(program.cycles * count for program, count in launches.items())


if __name__ == "__main__":
    for name in [word for word in sys.argv[1:] if word in CASES] or CASES:
        make, lessons, sizes = CASES[name]
        for unit in [word for word in sys.argv[1:] if word in ("time", "cycles")] or ("time", "cycles"):
            subject: Any = make() if unit == "time" else make
            measure = seconds if unit == "time" else cycles
            ratios = [
                statistics.median(
                    measure(subject, lessons, size) / measure(subject, (), size)
                    for _ in range(ROUNDS if unit == "time" else 1)
                )
                for size in sizes
            ]
            each = ", ".join(f"{size}: {ratio:.2f}" for size, ratio in zip(sizes, ratios, strict=True))
            print(f"{name:9}{unit:7}padded over exact, mean {statistics.mean(ratios):.2f}; at {each}", flush=True)
