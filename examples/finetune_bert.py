"""Fine-tunes BERT with Hugging Face's Trainer, to tell sentences from shuffled ones. It finds the device itself."""

import random
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODEL = "google-bert/bert-base-uncased"
WORDS, TOKENS = 10, 16


def examples(tokenizer: Any, text: str, count: int) -> list[dict[str, Any]]:
    words, made = re.findall(r"[A-Za-z]+", text), []
    for number in range(count):
        start, is_shuffled = random.randrange(len(words) - WORDS), number % 2
        phrase = words[start : start + WORDS]
        if is_shuffled:
            random.shuffle(phrase)
        encoded = tokenizer(" ".join(phrase), padding="max_length", truncation=True, max_length=TOKENS)
        made.append({**encoded, "labels": is_shuffled})
    return made


def accuracy(result: Any) -> dict[str, float]:
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()}


def main(steps: int = 30) -> float:
    random.seed(0)
    torch.manual_seed(0)
    tokenizer, text = AutoTokenizer.from_pretrained(MODEL), Path(__file__).with_name("lighthouse.txt").read_text()
    split = len(text) * 3 // 4
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(
            AutoModelForSequenceClassification.from_pretrained(MODEL),
            TrainingArguments(folder, max_steps=steps, bf16=True, logging_steps=5, save_strategy="no"),
            train_dataset=examples(tokenizer, text[:split], 8 * steps),
            eval_dataset=examples(tokenizer, text[split:], 64),
            compute_metrics=accuracy,
        )
        trainer.train()
        score = trainer.evaluate()["eval_accuracy"]
    print(f"On {trainer.args.device}, {score:.0%} of the held-out phrases are told right.")
    return score


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
