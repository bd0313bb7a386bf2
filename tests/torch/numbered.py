"""Loops that give their own step numbers. Each has six batches, and ends with a mark."""

import time

import torch
from torch.utils.data import DataLoader

import rankscope


def train(top=lambda i: None, bottom=lambda i: None):
    for index, batch in enumerate(DataLoader(torch.ones(6, 2))):
        if top(index) is not None:
            rankscope.step(top(index))
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.001)
        if bottom(index) is not None:
            rankscope.step(bottom(index))


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
rankscope.register()

train(top=lambda i: i)
rankscope.mark("at the top")
train(top=lambda i: i + 1)
rankscope.mark("from 1 again")
train(top=lambda i: 20 + 2 * i)
rankscope.mark("in twos")
train(top=lambda i: None if i % 3 else 40 + i)
rankscope.mark("every third")
train(top=lambda i: 50)
rankscope.mark("repeated")
train(bottom=lambda i: 56 + i)
rankscope.mark("the one that ended, at the bottom")
train(bottom=lambda i: 63 + i)
rankscope.mark("the next, at the bottom")
for name in ("after a resume", "after the same resume"):
    rankscope.step(100)
    train()
    rankscope.mark(name)
rankscope.step(200)
for index, batch in enumerate(DataLoader(torch.ones(6, 2))):
    rankscope.step(200 + index)
    model(batch).sum().backward()
    if index % 2:
        optimizer.step()
rankscope.mark("each micro-batch")
