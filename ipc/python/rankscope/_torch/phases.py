"""Ranges for forward and backward passes, loader waits and checkpoints."""

from __future__ import annotations

import io
from typing import Any, Callable

from _rankscope_hook import attempt

from . import steps, works, wrapping
from .wrapping import Function, replace, run_phase, this_thread


def _phase(
    name: bytes, domain: bytes, is_wanted: Callable[..., bool]
) -> Callable[[Function], Function]:
    """`is_wanted` gets the call's arguments."""

    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if wrapping.is_compiling() or not is_wanted(*args, **kwargs):
                return original(*args, **kwargs)
            return run_phase(name, domain, original, args, kwargs)

        return wrapper

    return wrap


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _outside_phases(*args: Any, **kwargs: Any) -> bool:
    return not this_thread.in_phase


def hook_forward(torch: Any) -> None:
    """Hooks on modules would send each down a slower path, and be pickled with the model."""
    is_compiling, is_grad_enabled = wrapping.is_compiling, torch.is_grad_enabled

    def wrap(original: Function) -> Function:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or this_thread.in_phase:
                return original(self, *args, **kwargs)
            # A loss or an activation is no model.
            if not (getattr(self, "_modules", None) or getattr(self, "_parameters", None)):
                return original(self, *args, **kwargs)
            name = b"forward" if is_grad_enabled() else b"evaluate"
            return run_phase(name, b"phase", original, (self, *args), kwargs)

        return call

    replace([torch.nn.Module], "__call__", wrap)
    torch.nn.Module.__call__.__qualname__ = "Module.__call__"  # where pickle must find it


def hook_backward(torch: Any) -> None:
    def wrap(original: Function) -> Function:
        def and_its_collectives(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if works.watch.pending or works.watch.launched:
                attempt("the ends of collectives", works.watch.end_pass)
            return result

        def backward(*args: Any, **kwargs: Any) -> Any:
            if wrapping.is_compiling():
                return original(*args, **kwargs)
            if this_thread.in_phase:
                return and_its_collectives(*args, **kwargs)
            return run_phase(b"backward", b"phase", and_its_collectives, args, kwargs)

        return backward

    replace([torch.autograd], "backward", wrap)


def hook_loader(torch: Any) -> None:
    def wrap_next(original: Function) -> Function:
        def next_batch(self: Any) -> Any:
            if wrapping.is_compiling() or this_thread.in_phase:
                return original(self)
            steps.counter.before_batch()
            batch = run_phase(b"next", b"dataloader", original, (self,), {})
            steps.counter.after_batch()
            return batch

        return next_batch

    module = torch.utils.data.dataloader
    replace([module._BaseDataLoaderIter], "__next__", wrap_next)
    replace([module.DataLoader], "__iter__", _phase(b"start", b"dataloader", _outside_phases))


def hook_loader_workers(torch: Any) -> None:
    module = torch.utils.data._utils.fetch
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        replace([fetcher], "fetch", _phase(b"load", b"worker", _outside_phases))


def hook_save(torch: Any) -> None:
    def is_to_file(obj: Any = None, f: Any = None, *args: Any, **kwargs: Any) -> bool:
        return not isinstance(f, io.BytesIO)  # which is how a tensor pickles itself

    replace([torch.serialization, torch], "save", _phase(b"save", b"checkpoint", is_to_file))


def hook_distributed_save(module: Any) -> None:
    for name in ("save", "async_save"):
        wrap = _phase(name.encode(), b"checkpoint", _always)
        replace([module.state_dict_saver, module], name, wrap)


def hook_safetensors(module: Any) -> None:
    replace([module], "save_file", _phase(b"save", b"checkpoint", _always))
