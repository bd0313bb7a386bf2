"""Hugging Face's Trainer, on a small BERT."""

import os
import tempfile

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

CALLS = {"__getitem__": 8, "tokenize": 8, "collate": 1, "compute_loss": 1, "weigh": 1}
CALLS |= {"on_step_begin": 1, "on_step_end": 1, "on_pre_optimizer_step": 1, "training_step": 1}
STEPS = int(os.environ["STEPS"])


def tokenize(text):
    return torch.tensor([len(word) for word in text.split()])


class Reviews(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * STEPS

    def __getitem__(self, index):
        return tokenize("it was a good film " * 12), index % 2


def collate(rows):
    tokens, labels = zip(*rows)
    return {"input_ids": torch.stack(tokens), "labels": torch.tensor(labels)}


def weigh(loss):
    return loss * 0.5


class Progress(TrainerCallback):
    def on_step_begin(self, args, state, control, **others):
        self.began = state.global_step

    def on_pre_optimizer_step(self, args, state, control, **others):
        self.updated = state.global_step

    def on_step_end(self, args, state, control, **others):
        self.ended = state.global_step


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, **options):
        return weigh(super().compute_loss(model, inputs, **options))

    def training_step(self, *arguments):
        return super().training_step(*arguments).detach()


def main(folder):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 500}
    config = BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    )
    model = BertForSequenceClassification(config)
    WeightedTrainer(model, arguments, collate, Reviews(), callbacks=[Progress()]).train()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        main(out)
