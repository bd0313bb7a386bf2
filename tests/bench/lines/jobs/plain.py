"""Plain DDP, with a loader's worker."""

import os

import torch
import torch.distributed as dist
from torch import nn

CALLS = {"__getitem__": 8, "augment": 8, "forward": 1, "attend": 2, "compute_loss": 1}
CALLS |= {"train_step": 1, "clip": 1, "log": 1, "update_average": 1}


def augment(image):
    return image + 0.1 * torch.randn_like(image)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 16 * int(os.environ["STEPS"])

    def __getitem__(self, index):
        return augment(torch.ones(48, 128)), index % 10


def attend(tokens, projection):
    query, key, value = projection(tokens).chunk(3, -1)
    return tokens + nn.functional.scaled_dot_product_attention(query, key, value)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(128, 256), nn.Linear(256, 10)
        self.projections = nn.ModuleList(nn.Linear(256, 768) for _ in range(2))

    def forward(self, images):
        tokens = self.embed(images)
        for projection in self.projections:
            tokens = attend(tokens, projection)
        return self.head(tokens.mean(1))


def compute_loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def train_step(model, optimizer, images, labels):
    optimizer.zero_grad()
    loss = compute_loss(model(images), labels)
    loss.backward()
    clip(model)
    optimizer.step()
    return loss.item()


def update_average(average, model):
    average.update_parameters(model)


def log(history, loss):
    history.append(round(loss, 3))


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer, history = torch.optim.AdamW(model.parameters()), []
    average = torch.optim.swa_utils.AveragedModel(model.module)
    sampler = torch.utils.data.DistributedSampler(Images())
    for batch in torch.utils.data.DataLoader(Images(), 8, sampler=sampler, num_workers=1):
        log(history, train_step(model, optimizer, *batch))
        update_average(average, model.module)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
