"""Registers a process under the rank that torch.distributed gives it."""

from __future__ import annotations

import multiprocessing
import os
from typing import Any
from urllib.parse import parse_qsl, urlparse

from .. import _program, register

_REGISTER_TIMEOUT_S = 0.1

_inherited_rank = os.environ.get("RANK")


def note_inherited_rank() -> None:
    global _inherited_rank
    _inherited_rank = os.environ.get("RANK")


def take(rank: int, world_size: int) -> None:
    """Without this, ranks that mp.spawn or Lightning starts would all be rank 0."""
    is_helper = multiprocessing.parent_process() is not None and _inherited_rank == str(rank)
    if rank >= 0 and not is_helper and not _program.registers:
        known_size = world_size if world_size > 0 else None
        register(rank, world_size=known_size, timeout=_REGISTER_TIMEOUT_S)
        _program.registers = False  # that was us


def given_to_init(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int]:
    """The rank and world size that init_process_group will find, with -1 for an unknown one."""
    given = dict(zip(("backend", "init_method", "timeout", "world_size", "rank"), args)) | kwargs
    url = urlparse(given.get("init_method") or "env://")
    query = dict(parse_qsl(url.query))
    reads_environment = url.scheme == "env" and given.get("backend") != "mpi"

    def find(name: str) -> int:
        if given.get(name) not in (None, -1):
            return int(given[name])
        text = query.get(name, os.environ.get(name.upper(), "") if reads_environment else "")
        return int(text) if text.isdecimal() else -1

    return find("rank"), find("world_size")
