"""Prints what PyTorch's compilers and pickles make of a model. The hook must not change it."""

import inspect
import json
import pickle
import warnings

import cloudpickle
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint


class Layer(nn.Linear):
    def __call__(self, inputs):
        return super().__call__(inputs).relu()


class Broken(nn.Sequential):
    def forward(self, inputs):
        for layer in self:
            inputs = checkpoint(layer, inputs, use_reentrant=False)
            torch._dynamo.graph_break()
        return inputs


class Descent(torch.optim.SGD):
    def step(self):
        super().step()


def backend(graph, inputs):
    seen["graphs"].append([str(node.target).split(" at 0x")[0] for node in graph.graph.nodes])
    return graph


def train(run):
    for _ in range(2):
        loss = run(inputs).sum()
        loss.backward()
        optimizer.step()
        seen["losses"].append(loss.item().hex())


torch.manual_seed(0)
seen = {"graphs": [], "losses": []}
plain = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
model = nn.Sequential(plain, Layer(4, 4))
optimizer = Descent(model.parameters())
inputs = torch.ones(2, 4)
with warnings.catch_warnings(record=True) as caught:
    train(torch.compile(model, backend=backend, fullgraph=True))
    train(torch.compile(lambda x: model(x) * 2, backend=backend, fullgraph=True))
    train(torch.compile(Broken(*model), backend=backend))
    plain.register_forward_hook(lambda module, given, result: result + 1)
    train(torch.compile(lambda x: model(x) * 3, backend=backend, fullgraph=True))
    plain._forward_hooks.clear()
    seen["fx"] = torch.fx.symbolic_trace(plain).code
    seen["export"] = [
        torch.export.export(model, (inputs,), strict=strict).graph_module.code
        for strict in (False, True)
    ]
    seen["jit"] = [torch.jit.script(plain).code, torch.jit.trace(plain, inputs).code]
    seen["vmap"] = torch.vmap(model)(inputs).tolist()
    everything = (model, optimizer, torch.save, nn.Module.__call__)
    seen["pickles"] = [b"rankscope" in way.dumps(everything) for way in (pickle, cloudpickle)]
    seen["arguments"] = inspect.getfullargspec(torch.save).args
    model.compile(backend=backend, fullgraph=True)
    train(model)
seen["warnings"] = sorted(str(warning.message) for warning in caught)
seen["frames"] = dict(counters["frames"])
print(json.dumps(seen))
