"""Times a few of a step's collectives on the device, and the stream's waits for them."""

from __future__ import annotations

import os
import threading
from typing import Any

from .. import _native
from .device_reader import WAIT, Mark, TimedCollective
from .device_timeline import Timeline

# Of a communicator's collectives in a step, all are timed up to this many; beyond it, some pairs.
_MAX_TIMED, _SAMPLED_PAIRS = 32, 8
_MAX_PENDING = 2048
_COMM_NAME = 2  # among the arguments of collective_begin


class _Channel:
    """Picks by their places in the step, which are the same on every member."""

    __slots__ = ("count", "is_waited_in_python", "skipped", "stride", "usual_count")

    def __init__(self) -> None:
        self.count = self.usual_count = 0  # in this step, and in the last
        self.stride = 1
        self.skipped = 0  # waits that were not timed, since one was
        self.is_waited_in_python = False

    def picks_next(self) -> bool:
        place = self.count
        self.count += 1
        if self.stride == 1:
            return place < _MAX_TIMED
        # The first waits for whoever began the step late. Between a pair there is only work.
        is_due = place == 0 or (self.usual_count - 1 - place) % self.stride < 2
        return is_due and place < 2 * self.usual_count

    def end_step(self) -> None:
        self.usual_count, self.count, self.skipped = self.count, 0, 0
        # An odd stride meets each of the two or four collectives that a layer repeats.
        self.stride = (
            1 if self.usual_count <= _MAX_TIMED else self.usual_count // _SAMPLED_PAIRS | 1
        )


class _Thread(threading.local):
    wait: tuple[TimedCollective | None, _Channel, bytes, Any] | None = None


class Waits:
    """Holds no Work and no tensor. A wait finds its collective by the address of one of those."""

    def __init__(self, timeline: Timeline, engine: Any, in_autograd: Any) -> None:
        self._timeline, self._engine, self._in_autograd = timeline, engine, in_autograd
        # With one hardware queue, events around a collective stop it from overlapping with work.
        self._only_at_edges = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"
        self._channels: dict[bytes, _Channel] = {}
        self._other_waits = _Channel()  # for another stream, or for a batch of messages
        self._by_address: dict[int, tuple[TimedCollective | None, _Channel]] = {}
        self._open: list[TimedCollective] = []  # that no wait has ended
        self._this_thread = _Thread()
        self._of_pass: set[_Channel] = set()  # with collectives that this backward pass left going
        self._pass_mark: Mark | None = None  # after that pass's last kernel
        self._has_callback = False
        self.uses_side_streams = False

    def _side_stream(self) -> Any:
        """The current stream, unless it is the work's."""
        stream = self._timeline.api.current_stream()
        return None if stream == self._timeline.stream else stream

    def begin_collective(self, fields: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """`fields` are collective_begin's arguments. Give the result to end_collective()."""
        timeline, comm_name = self._timeline, fields[_COMM_NAME]
        channel = self._channels.get(comm_name) or self._channels.setdefault(comm_name, _Channel())
        is_picked = channel.picks_next() and len(timeline.reader.collectives) < _MAX_PENDING
        if not timeline.is_on or not timeline.is_on_path():
            return None
        side, name, timed = self._side_stream(), timeline.name, None
        self.uses_side_streams |= side is not None
        if is_picked:
            timed = TimedCollective((_native.collective_count(comm_name), *fields), channel)
        if timed and not self._only_at_edges:
            timed.begin = timeline.mark(WAIT) if side is None else timeline.mark_side(side)
        return timed, channel, name, side

    def end_collective(self, begun: tuple[Any, ...], addresses: tuple[int, ...]) -> None:
        """`addresses` are those by which a wait may name it, or none if its stream waits now."""
        timed, channel, name, side = begun
        timeline = self._timeline
        # DDP launches on the stream that it was built on, which need not be the work's.
        is_left_going = bool(addresses) and timeline.passes > 0
        if timed and not self._only_at_edges:
            end = self._end_wait(channel, name, side, is_wait=not addresses)
            timed.end = None if addresses else end
            timed = timed if timed.begin else None
        elif not addresses and side is None:
            self._skip_wait(channel)
        if timed and (timed.begin or is_left_going):
            timeline.reader.collectives.append(timed)
            if not timed.end:
                self._open.append(timed)
        if len(self._by_address) < _MAX_PENDING:
            for address in addresses:
                self._by_address[address] = (None if self._only_at_edges else timed), channel
        if is_left_going and not channel.is_waited_in_python and self._in_autograd():
            self._of_pass.add(channel)
            if not self._has_callback:
                self._has_callback = True
                self._engine.queue_callback(self._after_last_kernel)

    def _skip_wait(self, channel: _Channel) -> None:
        self._timeline.untimed += 1
        channel.skipped += 1

    def _end_wait(self, channel: _Channel, name: bytes, side: Any, is_wait: bool) -> Mark | None:
        if side is not None:
            return self._timeline.mark_side(side) if is_wait else None
        skipped = channel.skipped if is_wait else 0
        channel.skipped -= skipped
        return self._timeline.mark(name, skipped)

    def begin_wait(self, address: int, stream: Any = None) -> bool:
        """For a collective's address, or 0 for another stream. If true, end_wait() follows."""
        timeline = self._timeline
        if not timeline.is_on or self._this_thread.wait or not timeline.is_on_path():
            return False
        known = self._by_address.pop(address, None)
        timed, channel = known or (None, self._other_waits)
        channel.is_waited_in_python = True
        side = self._side_stream() if stream is None else stream
        if side == timeline.stream:
            side = None
        if side is not None and not timed:
            return False
        if self._only_at_edges or not (timed if known else channel.picks_next()):
            self._skip_wait(channel)
            return False
        self._this_thread.wait = timed, channel, timeline.name, side
        if side is None:
            timeline.mark(WAIT)
        return True

    def end_wait(self, is_for_work: bool) -> None:
        wait, self._this_thread.wait = self._this_thread.wait, None
        if not wait:
            return
        timed, channel, name, side = wait
        end = self._end_wait(channel, name, side, is_wait=True)
        if timed:
            timed.end = timed.end or end
        elif is_for_work:  # a batch of messages has one Work, which no operator returns
            self._end_open(end, [t for t in self._open if t.fields[-1] != _native.NO_PEER])

    def knows(self, address: int) -> bool:
        return address in self._by_address

    def _after_last_kernel(self) -> None:
        """The autograd engine calls this before DDP's callback, which waits for the all-reduces."""
        self._has_callback = False
        if any(not channel.is_waited_in_python for channel in self._of_pass):
            self._pass_mark = self._timeline.mark(self._timeline.name)

    def before_pass_ends(self) -> None:
        if self._pass_mark and self._pass_mark is self._timeline.last:
            self._timeline.name = WAIT

    def end_pass(self, end: Mark | None) -> None:
        ended = [timed for timed in self._open if timed.channel in self._of_pass]
        for timed in ended:
            timed.begin = timed.begin or self._pass_mark
        self._end_open(end, [timed for timed in ended if not timed.channel.is_waited_in_python])
        self._of_pass.clear()
        self._pass_mark, self._has_callback = None, False

    def _end_open(self, end: Mark | None, ended: list[TimedCollective]) -> None:
        for timed in ended:
            timed.end = timed.end or end
        self._open = [timed for timed in self._open if not timed.end]

    def end_step(self) -> None:
        self._end_open(self._timeline.last, self._open)
        self._by_address.clear()
        self._other_waits.end_step()
        for channel in self._channels.values():
            channel.end_step()
