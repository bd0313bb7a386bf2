"""Ranges for forward and backward passes, loader waits and checkpoints."""

from __future__ import annotations

import io
from typing import Any, Callable

from _rankscope_hook import attempt

from .. import _native
from . import devices, facts, losses, steps, works
from .device_reader import OTHER
from .wrapping import BYPASSES_ENTRY_POINTS, NO_RANGE, Hook, intercept, replace, watch_collections

# The DDP module of the last forward pass, if the backward pass after it will average gradients.
_syncing_module = 0


def _always(name: bytes) -> Callable[..., bytes]:
    def before(*args: Any, **kwargs: Any) -> bytes:
        watch_collections()
        return name

    return before


def _leave(first: object, has_returned: bool) -> None:
    if devices.timeline:
        devices.timeline.leave()


def hook_forward(torch: Any) -> None:
    """Hooks on modules would send each down a slower path, and be pickled with the model."""
    is_grad_enabled = torch.is_grad_enabled

    def before(module: Any = None, /, *args: Any, **kwargs: Any) -> bytes | None:
        global _syncing_module
        # A loss or an activation is no model.
        if not (getattr(module, "_modules", None) or getattr(module, "_parameters", None)):
            return None
        watch_collections()
        name = b"forward" if is_grad_enabled() else b"evaluate"
        if steps.loop.is_on:
            steps.loop.before_pass(module)
        if name == b"forward" and module.__dict__.get("require_backward_grad_sync"):
            _syncing_module = id(module)
        devices.note_pass(module, args)
        if devices.timeline:
            devices.timeline.enter(name)
        return name

    hook = Hook(before, _leave, b"phase", only_outside_phases=True)
    if not BYPASSES_ENTRY_POINTS:
        replace([torch.nn.Module], "__call__", hook)
        return
    # This needs no forwarder: `module(x)` is seen, and `super().__call__(x)` one level down.
    intercept(torch.nn.Module.__call__, hook)
    intercept(torch.nn.Module._call_impl, hook)


def _note_sync() -> None:
    global _syncing_module
    if _syncing_module in steps.synced_modules:
        _native.mark(b"extra sync", b"loop")
    steps.synced_modules.add(_syncing_module)
    _syncing_module = 0


def hook_backward(torch: Any) -> None:
    checker, is_anomaly_enabled = losses.Losses(torch), torch.is_anomaly_enabled

    def before(*args: Any, **kwargs: Any) -> bytes:
        watch_collections()
        if steps.loop.is_on:
            steps.loop.before_backward()
        copying: Any = None
        if args and not _native.idle.value:
            copying = attempt(losses.WHAT, checker.check, args[0])
            facts.note_anomaly_detection(is_anomaly_enabled())
        if _syncing_module:
            _note_sync()
        devices.begin_backward(args)
        if copying:
            checker.await_copy(*copying)
        return NO_RANGE if _native.in_phase() else b"backward"

    def after(tensors: object, has_returned: bool) -> None:
        devices.end_backward()
        if has_returned and (works.watch.pending or works.watch.launched):
            attempt("the ends of collectives", works.watch.end_pass)

    replace([torch.autograd], "backward", Hook(before, after, b"phase"))


def hook_loader(torch: Any) -> None:
    def before_next(*args: Any, **kwargs: Any) -> bytes:
        watch_collections()
        steps.counter.before_batch()
        if steps.loop.is_on:
            steps.loop.before_batch()
        if devices.timeline:
            devices.timeline.enter(OTHER)
        return b"next"

    def after_next(iterator: object, has_returned: bool) -> None:
        _leave(iterator, has_returned)
        if has_returned:
            steps.counter.after_batch()

    module = torch.utils.data.dataloader
    hook = Hook(before_next, after_next, b"dataloader", only_outside_phases=True)
    replace([module._BaseDataLoaderIter], "__next__", hook)
    hook = Hook(_always(b"start"), None, b"dataloader", only_outside_phases=True)
    replace([module.DataLoader], "__iter__", hook)


def _before_workers_start(*args: Any, **kwargs: Any) -> None:
    _native.mark(b"workers start", b"loop")


def hook_loader_workers(torch: Any) -> None:
    iterator = torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    replace([iterator], "__init__", Hook(_before_workers_start, None, b""))
    module = torch.utils.data._utils.fetch
    hook = Hook(_always(b"load"), None, b"worker", only_outside_phases=True)
    for fetcher in (module._MapDatasetFetcher, module._IterableDatasetFetcher):
        replace([fetcher], "fetch", hook)


_SAVE = Hook(_always(b"save"), None, b"checkpoint")
_REMOVE = Hook(_always(b"remove"), None, b"checkpoint")
_ASYNC_SAVE = Hook(_always(b"async_save"), None, b"checkpoint")


def hook_save(torch: Any) -> None:
    def before(obj: Any = None, f: Any = None, *args: Any, **kwargs: Any) -> bytes | None:
        if isinstance(f, io.BytesIO):  # which is how a tensor pickles itself
            return None
        watch_collections()
        return b"save"

    replace([torch.serialization, torch], "save", Hook(before, None, b"checkpoint"))


def hook_distributed_save(module: Any) -> None:
    replace([module.state_dict_saver, module], "save", _SAVE)
    replace([module.state_dict_saver, module], "async_save", _ASYNC_SAVE)


def hook_lightning(module: Any) -> None:
    """It saves into memory, and then writes that to a file."""
    replace([module.Trainer], "save_checkpoint", _SAVE)


def hook_lightning_files(module: Any) -> None:
    replace([module.TorchCheckpointIO], "remove_checkpoint", _REMOVE)


def hook_safetensors(module: Any) -> None:
    replace([module], "save_file", _SAVE)
