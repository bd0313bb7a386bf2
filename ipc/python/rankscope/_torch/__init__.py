"""The PyTorch hook. Its parts are independent, so a new PyTorch that breaks one leaves the rest."""

from __future__ import annotations

from typing import Any

from _rankscope_hook import attempt, when_imported

from . import collectives, compiler, devices, groups, phases, profiler, steps, wrapping

_LIGHTNINGS = (("lightning.pytorch", "lightning.fabric"), ("pytorch_lightning", "lightning_fabric"))


def install(torch: Any) -> None:
    is_distributed = torch.distributed.is_available()  # first: any other `torch` gets one warning
    wrapping.prepare()
    devices.prepare(torch)
    attempt("forward passes", phases.hook_forward, torch)
    attempt("backward passes", phases.hook_backward, torch)
    attempt("steps", steps.hook_optimizers, torch)
    attempt("loader waits", phases.hook_loader, torch)
    attempt("loader workers", phases.hook_loader_workers, torch)
    when_imported("torch._dynamo", "compilations", compiler.hook_compiler)
    attempt("checkpoints", phases.hook_save, torch)
    when_imported("torch.distributed.checkpoint", "checkpoints", phases.hook_distributed_save)
    when_imported("safetensors.torch", "checkpoints", phases.hook_safetensors)
    for trainer, fabric in _LIGHTNINGS:
        when_imported(f"{trainer}.trainer.trainer", "checkpoints", phases.hook_lightning)
        when_imported(f"{fabric}.plugins.io.torch_io", "checkpoints", phases.hook_lightning_files)
    attempt("profilers", profiler.hook_profiler, torch)
    if is_distributed:
        attempt("ranks", groups.hook_init, torch)
        attempt("groups", groups.hook_new_group, torch)
        attempt("collectives", collectives.hook_operators, torch)
