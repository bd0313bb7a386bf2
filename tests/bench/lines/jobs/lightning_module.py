"""Lightning, on a small convolutional network."""

import os

import lightning
import torch
from torch import nn

CALLS = {"__getitem__": 16, "forward": 1, "training_step": 1, "accuracy": 1, "regularize": 1}
CALLS |= {"on_train_batch_start": 1, "on_train_batch_end": 1, "on_before_optimizer_step": 1}
STEPS = int(os.environ["STEPS"])


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 32 * STEPS

    def __getitem__(self, index):
        return torch.rand(3, 32, 32), index % 10


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


def regularize(layer):
    return 1e-4 * layer.weight.square().sum()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 24, 3), nn.ReLU(), nn.Conv2d(24, 24, 3), nn.ReLU())
        self.head = nn.Linear(24, 10)

    def forward(self, images):
        return self.head(self.body(images).mean((2, 3)))

    def training_step(self, batch, index):
        logits = self(batch[0])
        self.log("accuracy", accuracy(logits, batch[1]))
        return nn.functional.cross_entropy(logits, batch[1]) + regularize(self.head)

    def on_before_optimizer_step(self, optimizer):
        self.norm = self.head.weight.grad.norm()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Progress(lightning.Callback):
    def on_train_batch_start(self, trainer, *others):
        self.began = trainer.global_step

    def on_train_batch_end(self, trainer, *others):
        self.ended = trainer.global_step


if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        callbacks=[Progress()],
    ).fit(Classifier(), torch.utils.data.DataLoader(Images(), 16))
