"""Registers a process under the rank that torch.distributed gives it."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any

from _rankscope_hook import attempt

from .. import _program, register
from .wrapping import NO_RANGE, Hook, replace

_REGISTER_TIMEOUT_S = 0.1

_inherited_rank = os.environ.get("RANK")


def _note_inherited_rank() -> None:
    global _inherited_rank
    _inherited_rank = os.environ.get("RANK")


def _take_rank(rank: int, world_size: int) -> None:
    """Without this, ranks that mp.spawn or Lightning starts would all be rank 0."""
    is_helper = multiprocessing.parent_process() is not None and _inherited_rank == str(rank)
    if rank >= 0 and not is_helper and not _program.registers:
        known_size = world_size if world_size > 0 else None
        register(rank, world_size=known_size, timeout=_REGISTER_TIMEOUT_S)
        _program.registers = False  # that was us


def hook_process_groups(torch: Any) -> None:
    def take_given_rank(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("backend", "method", "timeout", "world_size", "rank"), args)) | kwargs
        _take_rank(given.get("rank", -1), given.get("world_size", -1))

    def take_actual_rank() -> None:
        _take_rank(torch.distributed.get_rank(), torch.distributed.get_world_size())

    def before_init(*args: Any, **kwargs: Any) -> bytes:
        """So that a rank that never reaches its peers is still registered."""
        attempt("ranks", take_given_rank, args, kwargs)
        return NO_RANGE

    def after_init(backend: object, has_returned: bool) -> None:
        if has_returned:
            attempt("ranks", take_actual_rank)

    owners = [torch.distributed.distributed_c10d, torch.distributed]
    os.register_at_fork(after_in_child=_note_inherited_rank)
    replace(owners, "init_process_group", Hook(before_init, after_init, b""))
