"""Pretrained models from Hugging Face give the CPU's answers."""

import pytest
import torch
import transformers
from chipless import compiled_programs
from helpers import assert_close, on

pytestmark = pytest.mark.pretrained


def on_both(model, run):
    with torch.no_grad():
        expected = run(model.eval(), "cpu")
        return run(model.to("tpu"), "tpu"), expected


def test_gpt2_gives_the_same_greedy_tokens():
    name = "openai-community/gpt2"
    prompt = dict(
        transformers.AutoTokenizer.from_pretrained(name)("The tensor processing unit is", return_tensors="pt")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    actual, expected = on_both(
        model, lambda m, device: m.generate(**on(device, prompt), max_new_tokens=8, do_sample=False)
    )
    assert actual.tolist() == expected.tolist()


def test_bert_gives_the_same_states_for_a_padded_batch():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = dict(tokenizer(["A short one.", "And one that is a good deal longer."], padding=True, return_tensors="pt"))
    model = transformers.AutoModel.from_pretrained(name)
    assert_close(*on_both(model, lambda m, device: m(**on(device, batch)).to_tuple()), rtol=1e-4, atol=1e-4)


def test_resnet50_gives_the_same_logits():
    images = torch.randn(2, 3, 224, 224)
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    assert_close(*on_both(model, lambda m, device: m(images.to(device)).logits), rtol=1e-4, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_compiled_generation_with_a_static_cache_gives_the_same_tokens(name):
    prompt = dict(transformers.AutoTokenizer.from_pretrained(name)("A tensor is", return_tensors="pt"))
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    tokens = []
    for device in ("cpu", "tpu"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        with compiled_programs() as programs:
            tokens.append(model.generate(**on(device, prompt), **options).tolist())
    assert tokens[0] == tokens[1]
    # One for the prompt, and one for all the tokens.
    assert sum(program.count("dot_general") > 10 for program in programs) == 2
