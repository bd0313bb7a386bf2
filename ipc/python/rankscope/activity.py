"""The records that `Monitor` returns. Their fields have msMonitor's names."""

# ruff: noqa: N815

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

TIMES = ("startNs", "endNs")
_PLACE = ("deviceId", "streamId")


class ActivityKind(str, enum.Enum):
    API = "API"
    Kernel = "Kernel"
    Communication = "Communication"
    Marker = "Marker"
    AclAPI = "AclAPI"
    NodeAPI = "NodeAPI"
    RuntimeAPI = "RuntimeAPI"
    Gap = "Gap"
    """Lost records. It is in a result whenever there are any, asked for or not."""


LAYERS = {
    "acl": ActivityKind.AclAPI,
    "node": ActivityKind.NodeAPI,
    "runtime": ActivityKind.RuntimeAPI,
}
"""The kinds that hold the API records of one `layer`."""


@dataclass
class Activity:
    startNs: int = 0
    endNs: int = 0
    ORDER: ClassVar[tuple[str, ...]]

    def to_tuple(self) -> tuple[str | int | float, ...]:
        """The fields in ORDER. Times are Unix microseconds, as floats, in steps of 0.25."""
        return tuple(
            getattr(self, name) / 1000 if name in TIMES else getattr(self, name)
            for name in self.ORDER
        )


@dataclass
class API(Activity):
    name: str = ""
    pid: int = 0
    tid: int = 0
    correlationId: int = 0
    ORDER = ("name", *TIMES, "pid", "tid", "correlationId")


@dataclass
class Kernel(Activity):
    name: str = ""
    deviceId: int = 0
    streamId: int = 0
    correlationId: int = 0
    type: str = ""
    ORDER = ("name", *TIMES, *_PLACE, "correlationId", "type")


@dataclass
class Communication(Activity):
    name: str = ""
    deviceId: int = 0
    streamId: int = 0
    count: int = 0
    dataType: str = ""
    commName: str = ""
    algType: str = ""
    correlationId: int = 0
    ORDER = ("name", *TIMES, *_PLACE, "count", "dataType", "commName", "algType", "correlationId")


@dataclass
class Marker(Activity):
    name: str = ""
    sourceKind: str = ""
    domain: str = ""
    id: int = 0
    pid: int = 0
    tid: int = 0
    deviceId: int = 0
    streamId: int = 0
    ORDER = ("name", "sourceKind", "domain", "id", *TIMES, "pid", "tid", *_PLACE)


@dataclass
class Gap(Activity):
    source: str = ""
    lost: int = 0
    ORDER = ("source", *TIMES, "lost")


CLASSES: dict[ActivityKind, type[Activity]] = {
    ActivityKind(shape.__name__): shape for shape in (API, Kernel, Communication, Marker, Gap)
} | dict.fromkeys(LAYERS.values(), API)


def from_record(record: Mapping[str, Any]) -> Activity:
    """Texts are interned, since a long recording repeats a few names many times."""
    shape = CLASSES[record["kind"]]
    fields: dict[str, Any] = {}
    for name in shape.ORDER:
        fields[name] = sys.intern(record[name]) if isinstance(record[name], str) else record[name]
    return shape(**fields)
