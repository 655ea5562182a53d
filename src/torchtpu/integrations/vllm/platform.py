"""What vLLM asks of the device in any process. Its front end forks, so none of this may start the device."""

from typing import Any

import torch
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from torchtpu import tpu
from torchtpu._distributed import process_group
from torchtpu.integrations.vllm import heads


def _unsupported(config: Any) -> list[str]:
    model, parallel = config.model_config, config.parallel_config
    asked = {
        "pooling models": model.runner_type != "generate",
        "multimodal and encoder-decoder models": model.is_multimodal_model or model.is_encoder_decoder,
        "state-space models": model.is_hybrid or model.is_attention_free,
        "mixture-of-experts models": model.is_moe,
        "quantization": model.quantization or config.cache_config.cache_dtype != "auto",
        "float16": model.dtype == torch.float16,
        "prompt embeddings": model.enable_prompt_embeds,
        "logits processors": model.logits_processors,
        "logprobs_mode": model.logprobs_mode != "raw_logprobs",
        "LoRA": config.lora_config,
        "speculative decoding": config.speculative_config,
        "watermarking": config.watermark_config,
        "KV transfer": config.kv_transfer_config,
        "parallelism other than tensor parallelism": parallel.world_size_across_dp > parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1,
    }
    return [name for name, is_asked in asked.items() if is_asked]


class TpuPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = simple_compile_backend = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = process_group.NAME

    set_device = staticmethod(tpu.set_device)
    manual_seed_all = staticmethod(tpu.manual_seed_all)
    get_current_memory_usage = staticmethod(tpu.memory_allocated)

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "tpu"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are for GPUs."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        return f"{__package__}.attention.PagedBackend"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        heads.pad_configurations()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # It is that module that imports this one.

        if vllm_config.model_config and (refused := _unsupported(vllm_config)):
            raise ValueError(f"on the tpu device, vLLM does not support {'; '.join(refused)}")
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{__package__}.worker.TpuWorker"
        vllm_config.scheduler_config.async_scheduling = False
        # A pass of the model is one program already.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        for name in ("prompt_logprobs", "prompt_logprob_token_ids", "logprob_token_ids", "thinking_token_budget"):
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f"on the tpu device, vLLM does not support {name}", parameter=name)
        if getattr(params, "logprobs", None) == -1:
            raise VLLMValidationError("on the tpu device, logprobs must be a count", parameter="logprobs")
