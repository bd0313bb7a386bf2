"""Prints the results and warnings of a sample of PyTorch's API. The hook must change none."""

import copy
import inspect
import io
import json
import os
import pickle
import re
import sys
import traceback
import warnings

import cloudpickle
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader

FOLDER = sys.argv[1]
CASES = []


def case(function):
    CASES.append(function)
    return function


def warn_at_each_level():
    """Returns the stack too. The last levels are beyond it."""
    for level in range(1, 13):
        warnings.warn(f"level {level}", stacklevel=level)
    return [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_stack()]


class Noisy(nn.Linear):
    def forward(self, inputs):
        warn_at_each_level()
        return super().forward(inputs)


class NoisyData(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        warn_at_each_level()
        return torch.ones(2)

    def __reduce__(self):
        warn_at_each_level()
        return NoisyData, ()


class Descent(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def small_model():
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def values(model):
    return [parameter.tolist() for parameter in model.parameters()]


def hooked_functions():
    model = small_model()
    return [
        torch.save,
        torch.serialization.save,
        torch.autograd.backward,
        nn.Module.__call__,
        DataLoader.__iter__,
        type(iter(DataLoader([1]))).__next__,
        type(torch.optim.SGD(model.parameters())).step,
        type(Descent(model.parameters())).step,
        dist.init_process_group,
        checkpoint.save,
        checkpoint.async_save,
    ]


@case
def inspection():
    return [
        [
            (function.__module__, function.__name__, function.__qualname__, function.__doc__),
            (inspect.getsource(function), inspect.getfile(function), inspect.isfunction(function)),
            (inspect.signature(function), inspect.getfullargspec(function)),
            (inspect.unwrap(function).__code__, function.__code__, function.__defaults__),
            (sorted(vars(function)), function.__globals__["__name__"]),
        ]
        for function in hooked_functions()
    ]


@case
def pickles_and_copies():
    functions = hooked_functions()
    by_name = [pickle.dumps(function) for function in functions]
    model = small_model()
    optimizer = Descent(model.parameters())
    for way in (copy.deepcopy, lambda both: pickle.loads(cloudpickle.dumps(both))):
        twin, its_optimizer = way((model, optimizer))
        twin(torch.ones(2)).backward()
        its_optimizer.step()
    return by_name, [copy.deepcopy(f) is f for f in functions], values(twin)


@case
def script_of_save():
    def save(tensor: torch.Tensor, path: str):
        torch.save(tensor, path)

    scripted = torch.jit.script(save)
    scripted(torch.ones(2), f"{FOLDER}/scripted.pt")
    return scripted.code, torch.load(f"{FOLDER}/scripted.pt", weights_only=False)


@case
def script_of_backward():
    def backward(tensor: torch.Tensor):
        torch.autograd.backward((tensor * 3).sum())

    scripted, tensor = torch.jit.script(backward), torch.ones(2, requires_grad=True)
    scripted(tensor)
    return scripted.code, tensor.grad


@case
def traces_and_their_source_lines():
    model, inputs = small_model(), torch.ones(2)
    exported = torch.export.export(model, (inputs,))
    return [
        str(torch.jit.trace(model, inputs).inlined_graph),
        torch.jit.script(model).code,
        torch.fx.symbolic_trace(model).code,
        [(node.name, node.meta.get("stack_trace")) for node in exported.graph.nodes],
        torch.fx._symbolic_trace._orig_module_call is nn.Module.__call__,
    ]


def compile_and_train(kind, has_scheduler=False, **options):
    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch._dynamo.reset()
    counters.clear()
    model, graphs = small_model(), []
    optimizer = kind(model.parameters(), lr=0.1)
    if has_scheduler:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step = torch.compile(optimizer.step, backend=backend, **options)
    for _ in range(2):
        model(torch.ones(2)).backward()
        step()
    return values(model), graphs, dict(counters["frames"])


@case
def compiled_step():
    return compile_and_train(torch.optim.SGD)


@case
def compiled_step_of_a_subclass_with_a_scheduler():
    return compile_and_train(Descent, has_scheduler=True)


@case
def compiled_step_in_one_graph():
    class Plain(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.sub_(parameter.grad)

    return compile_and_train(Plain, fullgraph=True)


@case
def compiled_save_and_backward():
    tensor = torch.ones(2, requires_grad=True)
    torch.compile(torch.autograd.backward, backend="eager")((tensor * 2).sum())
    torch.compile(torch.save, backend="eager")(tensor.grad, f"{FOLDER}/compiled.pt")
    return torch.load(f"{FOLDER}/compiled.pt")


@case
def torch_function():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append((function.__name__, function is torch.autograd.backward))
            return function(*args, **(kwargs or {}))

    model, seen = small_model(), []
    with Mode():
        torch.autograd.backward(model(torch.ones(2)))
        torch.optim.SGD(model.parameters()).step()
    return seen


@case
def warnings_from_inside_each_phase():
    model = nn.Sequential(Noisy(2, 1), nn.Softmax())
    [batch] = DataLoader(NoisyData())
    loss = model(batch).sum()
    loss.register_hook(lambda grad: warn_at_each_level() and None)
    torch.autograd.backward(loss, create_graph=True)
    torch.save(NoisyData(), os.devnull)
    return torch.optim.SGD(model.parameters()).step(warn_at_each_level)


@case
def warnings_of_pytorch_itself():
    tensor = torch.ones(1, requires_grad=True)
    torch.autograd.backward(tensor * 2, grad_variables=torch.ones(1))
    torch.optim.lr_scheduler.StepLR(torch.optim.SGD([tensor]), 1).step()
    checkpoint.save({"weight": torch.ones(2)}, checkpoint_id=f"{FOLDER}/sharded")
    return list(DataLoader([1], pin_memory=True))


@case
def a_warning_comes_once_for_each_line_that_calls():
    warnings.simplefilter("default")
    tensor = torch.ones(1, requires_grad=True)
    for _ in range(2):
        torch.autograd.backward(tensor * 2, grad_variables=torch.ones(1))
        torch.autograd.backward(tensor * 3, grad_variables=torch.ones(1))


@case
def errors_and_their_tracebacks():
    found = []
    for fail in [
        lambda: small_model()(torch.ones(5)),
        lambda: torch.autograd.backward(torch.ones(1)),
        lambda: torch.save(),
        lambda: torch.save(obj=1, f=io.BytesIO(), nonsense=2),
        lambda: torch.optim.SGD([torch.ones(1)]).step(lambda: 1 / 0),
        lambda: next(iter(DataLoader([]))),
        lambda: DataLoader.__iter__(),
        lambda: dist.init_process_group("gloo", "nonsense://"),
    ]:
        try:
            fail()
        except Exception:
            found.append(traceback.format_exc())
    return found


@case
def transforms():
    model, inputs = small_model(), torch.ones(4, 2)
    parameters = dict(model.named_parameters())
    gradient = torch.func.grad(lambda p: torch.func.functional_call(model, p, inputs).sum())
    with torch.autocast("cpu"):
        cast = model(inputs)
    return gradient(parameters), torch.vmap(model)(inputs), cast


@case
def distributed():
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=0, world_size=1)
    model, total = nn.parallel.DistributedDataParallel(Noisy(2, 1)), torch.ones(2)
    model(torch.ones(2)).backward()
    waited = dist.all_reduce(total, async_op=True).wait()
    dist.all_reduce_coalesced([total])
    dist.all_reduce(tracked := torch.ones(1, requires_grad=True) * 2)
    tracked.backward()
    gradient = model.module.weight.grad
    del model  # first: PyTorch can deadlock by itself if DDP has the last reference to a group
    dist.destroy_process_group()
    return waited, total, gradient


def outcome(function):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = repr(function())
    said = [f"{w.category.__name__} {w.filename}:{w.lineno} {w.message}" for w in caught]
    return [re.sub(r"0x[0-9a-f]+", "0x", text) for text in (result, *said)]


outcomes = {}
for function in CASES:
    try:
        outcomes[function.__name__] = outcome(function)
    except Exception as error:
        outcomes[function.__name__] = {"failed": repr(error)}
print(json.dumps(outcomes))
