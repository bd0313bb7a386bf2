"""Declares the members of process groups, and records the calls that make groups as waits."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any

from _rankscope_hook import attempt, warn

from .. import _native
from . import ranks
from .wrapping import NO_RANGE, Hook, replace

_INIT, _NEW_GROUP = b"init_process_group", b"new_group"
_NEW_GROUP_ARGUMENTS = ("ranks", "timeout", "backend", "pg_options", "use_local_synchronization")

members: dict[str, Sequence[int]] = {}
"""The global ranks of each group, by its name. They are empty if PyTorch does not list them."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waits: dict[bytes, int] = {}  # the span of each call in progress


_this_thread = _Thread()


def _declare(name: bytes, global_ranks: Sequence[int], description: str = "") -> None:
    if not _native.declare_group(name, global_ranks, _native.encode(description)):
        warn("some groups", "they are too many, or too irregular for their size")


def _declare_new(torch: Any) -> None:
    world = torch.distributed.distributed_c10d._world
    for group, name in list(world.pg_names.items()):
        if not members.get(name) and group in world.pg_group_ranks:
            members[name] = list(world.pg_group_ranks[group])
            description = getattr(group, "group_desc", "")
            _declare(
                _native.encode(name),
                members[name],
                "" if description == "undefined" else description,
            )


def find_members(torch: Any, name: str) -> Sequence[int]:
    """For a group that is not in `members`, as it was not made by a call that we follow."""
    attempt("groups", _declare_new, torch)
    return members.setdefault(name, ())


def _refresh(torch: Any) -> None:
    for destroyed in members.keys() - torch.distributed.distributed_c10d._world.pg_names.values():
        del members[destroyed]
    _declare_new(torch)


def _begin_wait(name: bytes) -> None:
    span = _native.collective_begin(name, b"", name, b"", 0, 0, 0, 0, False, _native.NO_PEER)
    _this_thread.waits[name] = span


def _end_wait(name: bytes) -> None:
    _native.end(_this_thread.waits.pop(name, 0))


def hook_init(torch: Any) -> None:
    dist = torch.distributed

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Registers before the call blocks, so that a rank that never meets its peers is known."""
        if dist.is_initialized():  # the call is about to fail
            return
        members.clear()  # PyTorch numbers its groups from 0 again
        rank, world_size = ranks.given_to_init(args, kwargs)
        ranks.take(rank, world_size)
        if world_size > 0:
            _declare(_INIT, range(world_size))
        _begin_wait(_INIT)

    def finish() -> None:
        ranks.take(dist.get_rank(), dist.get_world_size())
        _declare(_INIT, range(dist.get_world_size()))

    def before(*args: Any, **kwargs: Any) -> bytes:
        attempt("ranks", begin, args, kwargs)
        return NO_RANGE

    def after(backend: object, has_returned: bool) -> None:
        _end_wait(_INIT)
        if has_returned:
            attempt("ranks", finish)
            attempt("groups", _refresh, torch)

    os.register_at_fork(after_in_child=ranks.note_inherited_rank)
    replace([dist.distributed_c10d, dist], "init_process_group", Hook(before, after, b""))


def hook_new_group(torch: Any) -> None:
    dist = torch.distributed
    declared_size = 0

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal declared_size
        given = dict(zip(_NEW_GROUP_ARGUMENTS, args)) | kwargs
        # Only the members make a local call, so it must not use up a number.
        if given.get("use_local_synchronization") or not dist.is_initialized():
            return
        if declared_size != dist.get_world_size():
            declared_size = dist.get_world_size()
            _declare(_NEW_GROUP, range(declared_size))
        _begin_wait(_NEW_GROUP)

    def before(*args: Any, **kwargs: Any) -> bytes:
        attempt("groups", begin, args, kwargs)
        return NO_RANGE

    def after(given_ranks: object, has_returned: bool) -> None:
        _end_wait(_NEW_GROUP)
        if has_returned:
            attempt("groups", _refresh, torch)

    owners = [dist.distributed_c10d, dist]
    if hasattr(getattr(dist, "device_mesh", None), "new_group"):
        owners.append(dist.device_mesh)
    replace(owners, "new_group", Hook(before, after, b""))
