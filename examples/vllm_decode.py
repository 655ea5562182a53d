"""Decode steps of a model with random weights, to rehearse: torchtpu rehearse --target v6e-8 vllm_decode.py FOLDER

FOLDER needs only the model's config.json. The engine stays in this process, where the rehearsal is.
"""

import os
import sys

from vllm import LLM, SamplingParams

SEQUENCES = 16

if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    llm = LLM(
        sys.argv[1],
        dtype="bfloat16",
        load_format="dummy",
        skip_tokenizer_init=True,
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else "uni",
        max_num_seqs=SEQUENCES,
        max_num_batched_tokens=SEQUENCES,
    )
    llm.generate([{"prompt_token_ids": [1]}] * SEQUENCES, SamplingParams(max_tokens=8, ignore_eos=True))
