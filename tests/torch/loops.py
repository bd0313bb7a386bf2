"""Training loops of many shapes. Each has six steps, and ends by saving a checkpoint."""

import copy
import json
import os

import torch
from torch import nn
from torch.optim import LBFGS, SGD, Adam
from torch.utils.data import DataLoader

STEPS = 6
LOADER = DataLoader(torch.ones(STEPS, 2))
a, b = nn.Linear(2, 2), nn.Linear(2, 2)


def backward():
    loss = b(a(torch.ones(2))).sum()
    loss.backward()
    return loss


def two_optimizers():
    first, second = SGD(a.parameters()), Adam(b.parameters())
    for _ in range(STEPS):
        backward()
        first.step()
        second.step()


def adversaries():
    critic, artist = SGD(a.parameters()), SGD(b.parameters())
    for _ in LOADER:
        backward(), critic.step()
        backward(), artist.step()


def a_critic_that_runs_three_times_a_batch():
    critic, artist = SGD(a.parameters()), SGD(b.parameters())
    for _ in LOADER:
        for _ in range(3):
            backward(), critic.step()
        backward(), artist.step()


def one_that_runs_now_and_then():
    critic, artist = SGD(a.parameters()), SGD(b.parameters())
    for index, _ in enumerate(LOADER, 1):
        backward(), critic.step()
        if index % 3 == 0:
            backward(), artist.step()


def one_that_never_runs():
    used, _unused = SGD(a.parameters()), SGD(b.parameters())
    for _ in range(STEPS):
        backward(), used.step()


def one_after_the_other():
    for optimizer in (SGD(a.parameters()), Adam(a.parameters())):
        for _ in range(STEPS // 2):
            backward(), optimizer.step()


def one_inside_another():
    class Outer(SGD):
        def step(self):
            inner.step()
            super().step()

    inner, outer = Adam(b.parameters()), Outer(a.parameters())
    for _ in range(STEPS):
        backward(), outer.step()


def one_for_each_parameter_in_backward():
    model = copy.deepcopy(a)
    optimizers = {p: SGD([p]) for p in model.parameters()}
    hooks = [
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step()) for p in optimizers
    ]
    for _ in range(STEPS):
        model(torch.ones(2)).sum().backward()
    for hook in hooks:
        hook.remove()


def a_closure():
    optimizer = LBFGS(a.parameters(), lr=1e-3, max_iter=3)
    for _ in range(STEPS):
        optimizer.step(backward)


def a_step_that_raises():
    optimizer = SGD(a.parameters())
    for _ in range(STEPS):
        try:
            optimizer.step(lambda: 1 / 0)
        except ZeroDivisionError:
            backward(), optimizer.step()


def a_compiled_step():
    optimizer = Adam(a.parameters())

    @torch.compile(backend="eager")
    def train():
        backward()
        optimizer.step()

    for _ in range(STEPS):
        train()


def a_program_that_counts_for_itself():
    import rankscope

    optimizer = SGD(a.parameters())
    for _ in range(STEPS):
        backward(), optimizer.step()
        rankscope.step()


loops = [f for f in list(globals().values()) if getattr(f, "__module__", "") == __name__][1:]
for loop in loops:
    loop()
    torch.save(0, os.devnull)
print(json.dumps([loop.__name__ for loop in loops]))
