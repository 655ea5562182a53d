"""python trainer_on_ranks.py ddp|fsdp FOLDER"""

import sys

import torch
import transformers as hf


def train(folder, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 64, (32, 12))]
    arguments = hf.TrainingArguments(folder, max_steps=4, optim="sgd", learning_rate=0.1, save_strategy="no", **options)
    trainer = hf.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    trainer.save_model()
    return model


if __name__ == "__main__":
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}} if sys.argv[1] == "fsdp" else {}
    weight = train(sys.argv[2], per_device_train_batch_size=4, **sharding).lm_head.weight
    assert weight.device == torch.device("tpu", torch.distributed.get_rank())
    assert isinstance(weight, torch.distributed.tensor.DTensor) == bool(sharding)
