"""Reads traces through `rankscope export`, so that a new kind or field needs no change here."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

from . import _command
from ._companion import signals_blocked


@dataclass
class MissingData:
    """What a trace lacks."""

    notes: list[str] = field(default_factory=list)
    lost: Counter[str] = field(default_factory=Counter)  # by the Gap's source

    def lines(self) -> list[str]:
        sources = ", ".join(f"{source}: {count}" for source, count in self.lost.items())
        losses = f"{sum(self.lost.values())} records were lost ({sources}); see the Gap records"
        return [losses, *self.notes] if self.lost else self.notes


def records(
    paths: Sequence[str], missing: MissingData, stdin: IO[bytes] | None = None
) -> Iterator[dict[str, Any]]:
    """`missing` is complete once the last record has been taken.

    `stdin` is a Monitor's recording, whose reader must outlive the signals that the job handles.
    """
    arguments = ["export", "--format=jsonl", "--", *paths]
    with contextlib.ExitStack() as stack:
        with signals_blocked() if stdin else contextlib.nullcontext():
            lines = stack.enter_context(_command.run(arguments, missing.notes, stdin))
        for line in lines:
            if not line.endswith(b"\n"):  # the command has died, which its status will say
                break
            record = json.loads(line)
            if record["kind"] == "Gap":
                missing.lost[record["source"]] += record["lost"]
            yield record
