"""Hugging Face architectures at tiny random sizes: each entry gives a model and its inputs."""

import diffusers
import torch
import transformers as hf

TEXT = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
AUDIO = TEXT | {
    "conv_dim": (16, 16),
    "conv_kernel": (6, 3),
    "conv_stride": (3, 2),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


def text():
    ids, mask = torch.randint(3, 64, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def waves():
    return {"input_values": torch.randn(2, 200), "labels": torch.randint(3, 64, (2, 4))}


def spectra():
    return {"input_features": torch.randn(2, 8, 24), "labels": torch.randint(3, 64, (2, 5))}


def segments():
    return images() | {"labels": torch.randint(2, (2, 32, 32))}


def pairs():
    return {"input_ids": torch.randint(3, 64, (2, 7)), "pixel_values": torch.randn(2, 3, 32, 32), "return_loss": True}


CAUSAL, MASKED, TRANSLATING = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM, hf.AutoModelForSeq2SeqLM
CLASSIFYING = hf.AutoModelForImageClassification

TRANSFORMERS = {
    "gpt2": (CAUSAL, text, TEXT),
    "gpt_neox": (CAUSAL, text, TEXT),
    "gptj": (CAUSAL, text, TEXT | {"rotary_dim": 4}),
    "opt": (CAUSAL, text, TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": (CAUSAL, text, TEXT),
    "falcon": (CAUSAL, text, TEXT),
    "llama": (CAUSAL, text, DECODER),
    "mistral": (CAUSAL, text, DECODER | {"sliding_window": 4}),
    "qwen3": (CAUSAL, text, DECODER),
    "gemma2": (CAUSAL, text, DECODER),
    "phi3": (CAUSAL, text, DECODER),
    "mixtral": (CAUSAL, text, EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, text, EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "gpt_oss": (CAUSAL, text, EXPERTS | {"num_local_experts": 4}),
    "mamba": (CAUSAL, text, TEXT | {"state_size": 4}),
    "mamba2": (CAUSAL, text, TEXT | {"state_size": 4, "num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 4}),
    "bert": (MASKED, text, TEXT),
    "roberta": (MASKED, text, TEXT),
    "deberta-v2": (
        MASKED,
        text,
        TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    ),
    "modernbert": (MASKED, text, TEXT),
    "longformer": (MASKED, text, TEXT | {"attention_window": 4}),
    "t5": (TRANSLATING, text, TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "bart": (TRANSLATING, text, TOKENS | SEQ2SEQ),
    "switch_transformers": (
        TRANSLATING,
        text,
        TOKENS
        | {
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 48,
            "num_layers": 2,
            "num_decoder_layers": 2,
            "num_heads": 4,
            "num_experts": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
        },
    ),
    "vit": (CLASSIFYING, images, VISION),
    "swin": (
        CLASSIFYING,
        images,
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": (CLASSIFYING, images, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "resnet": (CLASSIFYING, images, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "segformer": (
        hf.AutoModelForSemanticSegmentation,
        segments,
        {"num_encoder_blocks": 2, "depths": [1, 1], "hidden_sizes": [8, 16], "decoder_hidden_size": 8},
    ),
    "clip": (hf.AutoModel, pairs, {"text_config": TEXT, "vision_config": VISION}),
    "wav2vec2": (hf.AutoModelForCTC, waves, AUDIO),
    "whisper": (
        hf.AutoModelForSpeechSeq2Seq,
        spectra,
        TOKENS | SEQ2SEQ | {"num_mel_bins": 8, "max_source_positions": 12},
    ),
}


def _unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    return model, {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 70]),
        "encoder_hidden_states": torch.randn(2, 5, 8),
    }


def _diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8, num_embeds_ada_norm=10
    )
    return model, {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 7]),
        "class_labels": torch.tensor([1, 2]),
    }


def _vae():
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    return model, {"sample": torch.randn(2, 3, 16, 16)}


DIFFUSERS = {"unet": _unet, "dit": _diffusion_transformer, "vae": _vae}


def build(name):
    if name in DIFFUSERS:
        return DIFFUSERS[name]()
    family, make_inputs, settings = TRANSFORMERS[name]
    return family.from_config(hf.AutoConfig.for_model(name, **settings)), make_inputs()
