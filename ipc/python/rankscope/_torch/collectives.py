"""Records collectives and point-to-point calls.

An implementation under the dispatcher's BackendSelect key sees every one, whether DDP, a direct
call or a functional collective makes it, and costs other operators nothing.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from _rankscope_hook import attempt, warn_of

from .. import _exceptions, _gc, _native
from . import devices, group_counters, groups, steps, works
from .wrapping import NO_RANGE, Hook, replace

# By operator: its name in records, and the argument whose elements are counted.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "reduce_scatter_": ("reduce_scatter", "output_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "output_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "outputs"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("monitored_barrier", None),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}
# HCCL's names, so that a host's record and a device's agree. Others keep PyTorch's, in capitals.
_DATA_TYPES = {"float16": "FP16", "float32": "FP32", "float64": "FP64", "bfloat16": "BFP16"}
_ALSO_IN_SET_UP = (b"broadcast", b"barrier", b"monitored_barrier")
# gloo completes these only inside a wait.
_NEED_A_WAIT = ("send", "recv", "reduce_scatter")

_libraries: dict[str, Any] = {}


@functools.cache
def _data_type(dtype: Any) -> bytes:
    name = str(dtype).removeprefix("torch.")
    return _DATA_TYPES.get(name, name.upper()).encode()


class _Operator:
    def __init__(self, torch: Any, operator: Any, name: str, counted: str | None) -> None:
        self._torch, self._name = torch, name.encode()
        arguments = operator._schema.arguments
        places = {argument.name: place for place, argument in enumerate(arguments)}
        self._group, self._counted = places["process_group"], places[counted] if counted else None
        self._async, self._tag = places.get("async_op"), places.get("tag")
        self._source, self._target = places.get("src"), places.get("dst")
        self._redispatch = operator._handle.redispatch_boxed
        c10d = torch._C._distributed_c10d
        self._count_registered_works = getattr(c10d, "_get_work_registry_size", lambda: 0)
        self._below, self._needs_a_wait = _keys_after_ours(torch), name in _NEED_A_WAIT

    def _communicator(self, args: tuple[Any, ...]) -> tuple[str, int]:
        """Returns its name, and the peer's global rank.

        A pair of ranks has one of its own, so that both ends give a message the same number.
        """
        group = self._torch.distributed.ProcessGroup.unbox(args[self._group])
        name = group.group_name
        members = groups.members.get(name)
        if members is None:
            members = groups.find_members(self._torch, name)
        if self._tag is None:
            return name, _native.NO_PEER
        if self._target is not None:
            other = args[self._target]
            ends = f"{group.rank()}>{other}"
        elif self._source is not None:
            other = args[self._source]
            ends = f"{other}>{group.rank()}"
        else:
            other, ends = -1, f"any>{group.rank()}"
        peer = members[other] if 0 <= other < len(members) else _native.NO_PEER
        return f"{name}:{ends}" + (f"#{args[self._tag]}" if args[self._tag] else ""), peer

    def _begin(self, args: tuple[Any, ...]) -> tuple[int, Sequence[Any], bool, Any]:
        """Returns the span, the tensors if they are on the CPU, whether the call is async, and
        what the device's timing has begun."""
        given = args[self._counted or 0]
        tensors = given if isinstance(given, (list, tuple)) else [given]
        on_cpu = tensors if tensors and tensors[0].is_cpu else ()
        device_id, data_type, count = 0, b"", 0
        if tensors and not on_cpu:
            if tensors[0].is_meta:
                return 0, (), False, None
            device_id = max(0, tensors[0].get_device())
        if tensors and self._counted is not None:
            data_type = _data_type(tensors[0].dtype)
            for tensor in tensors:
                count += tensor.numel()
        if self._async is None:
            is_async = self._tag is not None
        else:
            is_async = self._async >= len(args) or args[self._async]  # defaults are left out
        if works.watch.pending:
            works.watch.trim(self._count_registered_works())
        if not _gc.watching:
            _gc.watch()
        name, peer = self._communicator(args)
        comm_name = _native.encode(name)
        fields = self._name, data_type, comm_name, b"", count, 0, device_id, 0, is_async, peer
        if steps.loop.is_on and self._name not in _ALSO_IN_SET_UP:
            steps.loop.before_collective((self._name, name, count))
        # In clean-up code. The peers are in other calls, so this one may end the process.
        if (error := sys.exc_info()[1]) is not None:
            _exceptions.record(error, b"handling")
        group_counters.used_groups.add((name.partition(":")[0], bool(on_cpu)))
        timing = None
        if devices.waits and tensors and not on_cpu:
            timing = devices.guarded(devices.waits.begin_collective, fields)
        return _native.collective_begin(*fields), on_cpu, is_async, timing

    def _end_timing(self, timing: Any, output: Any, boxed: Any) -> None:
        work = None if boxed is None else self._torch.distributed.Work.unbox(boxed)
        addresses: tuple[int, ...] = ()
        if work is not None:
            while isinstance(output, (list, tuple)) and output:
                output = output[0]
            addresses = (devices.address_of(work),)
            if isinstance(output, self._torch.Tensor) and not output.is_sparse:
                addresses += (_storage_of(output),)
            attempt("the ends of functional collectives", _hook_wait_tensor, self._torch)
        if devices.waits:
            devices.waits.end_collective(timing, addresses)

    def _watch_work(self, span: int, tensors: Sequence[Any], is_async: bool, boxed: Any) -> bool:
        work = None if boxed is None else self._torch.distributed.Work.unbox(boxed)
        if work is None:
            return False
        storages: tuple[int, ...] = ()
        if self._needs_a_wait:
            storages = tuple(map(_storage_of, tensors))
            attempt("the ends of functional collectives", _hook_wait_tensor, self._torch)
        works.watch.add(work, span, is_async and not storages, storages)
        return True

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        span = 0  # while it is ours to end
        timing = boxed = None
        try:
            try:
                span, on_cpu, is_async, timing = self._begin(args)
            except Exception as error:
                warn_of("collectives", error)
            result = self._redispatch(keys & self._below, *args, **kwargs)
            boxed = result[-1] if isinstance(result, tuple) else result
            try:
                # Not on a device: to poll its work from another thread can break a graph's capture.
                if span and on_cpu and self._watch_work(span, on_cpu, is_async, boxed):
                    span = 0
            except Exception as error:
                warn_of("the ends of collectives", error)
                _native.discard(span)
            return result
        finally:
            if span:
                _native.end(span)
            if timing:
                devices.guarded(self._end_timing, timing, args[0], boxed)


def _storage_of(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _keys_after_ours(torch: Any) -> Any:
    return torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def _end_waited_for(tensor: Any) -> None:
    works.watch.end_waited_for(_storage_of(tensor))


def _begin_device_wait(waits: Any, tensor: Any) -> bool:
    if tensor.is_cpu or tensor.is_sparse or hasattr(tensor, "fake_device"):
        return False
    address = _storage_of(tensor)
    return bool(waits.knows(address) and waits.begin_wait(address))


def _hook_wait_tensor(torch: Any) -> None:
    """Only in a job that needs it, as it costs each functional collective's wait."""
    if "_c10d_functional" in _libraries:
        return
    library = _libraries["_c10d_functional"] = torch.library.Library("_c10d_functional", "IMPL")
    redispatch = torch.ops._c10d_functional.wait_tensor.default.redispatch
    below = _keys_after_ours(torch)

    def wait_tensor(keys: Any, tensor: Any) -> Any:
        waits = devices.waits
        is_timed = waits and devices.guarded(_begin_device_wait, waits, tensor)
        try:
            result = redispatch(keys & below, tensor)
        finally:
            if waits and is_timed:
                devices.guarded(waits.end_wait, False)
        if works.watch.pending and tensor.is_cpu and not tensor.is_sparse:
            attempt("the ends of functional collectives", _end_waited_for, tensor)
        return result

    library.impl("wait_tensor", wait_tensor, "BackendSelect", with_keyset=True)


def _before_wait(work: Any = None, /, *args: Any, **kwargs: Any) -> bytes:
    if devices.waits and id(work) not in works.watch.pending:
        devices.guarded(devices.waits.begin_wait, devices.address_of(work))
    return NO_RANGE


def _after_wait(work: Any, has_returned: bool) -> None:
    if devices.waits:
        devices.guarded(devices.waits.end_wait, True)
    if has_returned:
        works.watch.end(id(work))
    else:  # after a timeout, the collective may still be going
        attempt("the ends of collectives", works.watch.end_completed)


def hook_operators(torch: Any) -> None:
    def hook(operator: str, name: str, counted: str | None) -> None:
        wrapper = _Operator(torch, getattr(torch.ops.c10d, operator).default, name, counted)
        library.impl(operator, wrapper.run, "BackendSelect", with_keyset=True)

    library = _libraries["c10d"] = torch.library.Library("c10d", "IMPL")
    replace([torch.distributed.Work], "wait", Hook(_before_wait, _after_wait, b""))
    for operator, (name, counted) in _OPERATORS.items():
        if hasattr(torch.ops.c10d, operator):
            attempt("collectives", hook, operator, name, counted)
