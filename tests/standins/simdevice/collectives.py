"""Registers the backend "simccl", and reports its groups as the Flight Recorder would."""

import json
import os
import uuid

import torch
import torch.distributed as dist

from .native import native

_groups = []  # (name, ranks, native group), in the order of their creation


def _create(options, _backend_options):
    store, rank, size = options.store, options.group_rank, options.group_size
    path = store.compare_set("segment", "", f"/dev/shm/simccl-{uuid.uuid4().hex}").decode()
    group = native.Group(path, rank, size, options.timeout.total_seconds())
    if store.add("members", 1) % size == 0:
        os.unlink(path)
    _groups.append((options.group_id, list(options.global_ranks_in_group or range(size)), group))
    return native.make_backend(group, rank, size)


def set_link_scale(scale, group=None):
    """Multiplies the length of one group's later transfers. One member's call is enough."""
    wanted = (group or dist.group.WORLD).group_name
    next(each for name, _, each in reversed(_groups) if name == wanted).set_link_scale(scale)


def _with_our_groups(dump):
    """PyTorch does not export its recorder to other libraries, so we add to what it dumps.

    As with NCCL, the key of a status counts this process's groups, and need not be a group's name.
    """

    def dump_fr_trace_json(*args, **kwargs):
        trace = json.loads(dump(*args, **kwargs))
        for number, (name, ranks, group) in enumerate(_groups):
            config = {"name": name, "desc": "", "ranks": str(ranks)}
            trace.setdefault("pg_config", {})[name] = config
            enqueued, completed = group.status()
            if enqueued >= 0:
                trace.setdefault("pg_status", {})[str(number)] = {
                    "last_enqueued_collective": str(enqueued),
                    "last_started_collective": "-1",  # it needs timing to be turned on
                    "last_completed_collective": str(completed),
                }
        return json.dumps(trace).encode()

    return dump_fr_trace_json


def register():
    dist.Backend.register_backend("simccl", _create, extended_api=True, devices=["sim"])
    c10d = torch._C._distributed_c10d
    c10d._dump_fr_trace_json = _with_our_groups(c10d._dump_fr_trace_json)
