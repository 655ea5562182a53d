"""vLLM on the device. `make test-vllm` runs this in an environment of its own."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers as hf
from helpers import environment_with, rehearsed_programs, run_torchtpu
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"dtype": "float32", "max_model_len": 512, "max_num_seqs": 16}
STORY = "The keeper of the lighthouse climbed the stairs each night, and counted the ships. "
PROMPTS = ["A tensor is", "The capital of France is", STORY * 3 + "One day", STORY * 18 + "At last"]
NEW = 16


def greedy(count=NEW, **options):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **options)


def tokens_of(llm, prompts, params):
    return [list(x.outputs[0].token_ids) for x in llm.generate(prompts, params, use_tqdm=False)]


def stats(llm):
    return llm.collective_rpc("tpu_stats")[0]


def generate(model, ids, count=NEW, **options):
    ids = torch.tensor([ids])
    return model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None, **options)[0, -count:].tolist()


@pytest.fixture(scope="module", autouse=True)
def variables(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_TPU_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCH_TPU_FALLBACK", "error")
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # This process has started the device.
        yield


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def reference():
    return hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def expected(reference, tokenizer):
    return [generate(reference, tokenizer(prompt).input_ids) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def llm():
    return LLM(MODEL, **OPTIONS)


def test_greedy_tokens_are_those_of_transformers_with_and_without_a_cached_prefix(llm, expected):
    assert tokens_of(llm, PROMPTS, greedy()) == expected
    again = llm.generate(PROMPTS, greedy())
    assert [list(x.outputs[0].token_ids) for x in again] == expected
    assert again[-1].num_cached_tokens > 256


def test_200_requests_of_mixed_lengths_compile_nothing(llm):
    draws, before = random.Random(0), stats(llm)
    prompts = [{"prompt_token_ids": draws.choices(range(99, 9999), k=int(300 ** draws.random()))} for _ in range(200)]
    settings = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.8, "min_p": 0.01}, {"logprobs": 2, "presence_penalty": 1}]
    params = [
        SamplingParams(max_tokens=draws.randint(1, 12), ignore_eos=True, **draws.choice(settings)) for _ in prompts
    ]
    assert [len(x) for x in tokens_of(llm, prompts, params)] == [x.max_tokens for x in params]
    after = stats(llm)
    assert (after["compiles"], after["loads"]) == (before["compiles"], before["loads"])
    assert after["launches"] - before["launches"] < sum(x.max_tokens for x in params) / 4


def test_a_seed_gives_the_same_tokens_in_any_batch(llm):
    seeded = [SamplingParams(seed=seed, max_tokens=NEW, top_p=0.95, ignore_eos=True) for seed in (1, 2, None, 1)]
    together = tokens_of(llm, PROMPTS[:1] * 4, seeded)
    assert together[0] == together[3] == tokens_of(llm, PROMPTS[:1], seeded[0])[0]
    assert len(set(map(tuple, together))) == 3


def test_penalties_logprobs_and_grammars(llm, reference, tokenizer, expected):
    ids = tokenizer(PROMPTS[2]).input_ids
    assert tokens_of(llm, PROMPTS[2], greedy(repetition_penalty=1.5)) == [
        generate(reference, ids, repetition_penalty=1.5)
    ]
    assert tokens_of(llm, PROMPTS[0], greedy(2, logit_bias={77: 100})) == [[77, 77]]
    assert set(tokens_of(llm, PROMPTS[0], greedy(allowed_token_ids=[77, 78]))[0]) <= {77, 78}
    found = llm.generate(PROMPTS[2], greedy(1, logprobs=3))[0].outputs[0].logprobs[0]
    values, places = reference(torch.tensor([ids])).logits[0, -1].log_softmax(0).topk(3)
    assert [found[place].logprob for place in places.tolist()] == pytest.approx(values.tolist(), abs=1e-4)
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["heron", "walrus"]))
    assert llm.generate(PROMPTS[0], choice)[0].outputs[0].text in ("heron", "walrus")
    with pytest.raises(VLLMValidationError, match="does not support prompt_logprobs"):
        llm.generate(PROMPTS[0], greedy(prompt_logprobs=1))


@pytest.mark.parametrize("family", ["Mistral", "Gemma2"])
def test_windows_caps_and_a_cache_so_small_that_requests_are_preempted(family, tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 40, "initializer_range": 0.3}
    config = getattr(hf, f"{family}Config")(**sizes, attn_logit_softcapping=2.0, tie_word_embeddings=family == "Gemma2")
    (model := hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()).save_pretrained(tmp_path)
    small = LLM(
        str(tmp_path),
        **OPTIONS | {"max_model_len": 256, "max_num_seqs": 4},
        num_gpu_blocks_override=20,
        skip_tokenizer_init=True,
    )
    prompts = [torch.randint(3, 256, (length,)).tolist() for length in (5, 30, 60, 150)]
    actual = tokens_of(small, [{"prompt_token_ids": ids} for ids in prompts], greedy(60))
    assert actual == [generate(model, ids, 60) for ids in prompts]


@contextlib.contextmanager
def serving(log, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    command += [*(f"--{key}={value}" for key, value in OPTIONS.items()), *arguments]
    options = {"env": environment_with({}), "stderr": subprocess.STDOUT, "start_new_session": True}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, **options) as server:
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.5)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def streamed(client, prompt):
    options = {"max_tokens": NEW, "temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
    chunks = client.completions.create(model=MODEL, prompt=prompt, stream=True, **options)
    return [token for chunk in chunks for token in chunk.choices[0].token_ids]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_server_streams_them_refuses_a_long_request_and_restarts_with_no_compile(ranks, expected, tmp_path):
    arguments = [f"--tensor-parallel-size={ranks}"]
    for start in ("first", "second"):
        with serving(tmp_path / start, *arguments) as client, ThreadPoolExecutor(4) as pool:
            with pytest.raises(openai.BadRequestError, match="maximum context length"):
                streamed(client, STORY * 60)
            assert list(pool.map(streamed, [client] * 4, PROMPTS)) == expected
            question = [{"role": "user", "content": "What is the capital of France?"}]
            answer = client.chat.completions.create(model=MODEL, messages=question, max_tokens=12, temperature=0)
            assert "Paris" in answer.choices[0].message.content
    assert (tmp_path / "second").read_text().count("Warmed up with 0 compiles") == ranks


def test_a_tensor_parallel_pass_is_one_launch(expected):
    llm = LLM(MODEL, **OPTIONS | {"max_num_seqs": 4, "max_num_batched_tokens": 16}, tensor_parallel_size=2)
    before = stats(llm)
    assert tokens_of(llm, PROMPTS[:1], greedy()) == expected[:1]
    after = stats(llm)
    assert [after[name] - before[name] for name in ("launches", "compiles", "loads")] == [NEW, 0, 0]


DECODE = os.path.join(os.path.dirname(__file__), "..", "..", "examples", "vllm_decode.py")
each_slice = pytest.mark.parametrize(("target", "layers"), [("v6e-1", 2), ("v6e-8", 80)])


@pytest.fixture
def llama_70b(layers, tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=128256, max_position_embeddings=8192)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    return tmp_path


@each_slice
def test_a_decode_step_of_a_70b_llama_is_one_program_with_the_paged_kernel(target, layers, llama_70b):
    steps = [x for x in rehearsed_programs(target, DECODE, llama_70b) if "tpu_custom_call" in x["stablehlo"]]
    step = max(steps, key=lambda program: program["launches"])
    assert step["launches"] >= 8
    assert step["stablehlo"].count("func.call") == layers  # The layers share one kernel.
    assert step["stablehlo"].count("stablehlo.all_reduce") == (2 * layers + 1) * (target == "v6e-8")


@pytest.mark.libtpu
@each_slice
def test_a_decode_step_of_a_70b_llama_rehearses_with_the_paged_kernel(target, llama_70b, tmp_path):
    command = ["rehearse", f"--target={target}", f"--json={tmp_path / 'report.json'}", DECODE, llama_70b]
    print(run_torchtpu(*command, timeout=3600).stdout)
    (report,) = json.loads((tmp_path / "report.json").read_text())["reports"]
    assert report["fits"] and (report["step"]["launches"] == 1 or report["step"]["collectives"])
    assert {kernel["kernel"] for kernel in report["kernels"]} == {"paged attention"}
