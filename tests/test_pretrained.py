"""Pretrained models from Hugging Face give the CPU's answers."""

import pytest
import torch
import transformers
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
