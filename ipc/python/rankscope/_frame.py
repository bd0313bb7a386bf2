"""Turns records into a pandas DataFrame, without passing an integer through a float."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .errors import import_extra

_COMMON = {
    "kind": str,
    "host": str,
    "job": str,
    "attempt": int,
    "rank": int,
    "startNs": int,
    "endNs": int,
    "unfinished": bool,
}


def _series(pandas: Any, values: list[Any], shape: type) -> Any:
    if shape is bool:  # a flag is left out of a record when it is false
        return pandas.Series([bool(value) for value in values], dtype="bool")
    if shape is not int:
        return pandas.Series(values, dtype=None if values else "object")
    numbers = [value or 0 for value in values]
    dtype = "uint64" if max(numbers, default=0) >> 63 > 0 else "int64"
    series = pandas.Series(numbers, dtype=dtype)
    if None not in values:
        return series
    missing = pandas.Series([value is None for value in values])
    return pandas.Series(pandas.arrays.IntegerArray(series.to_numpy(), missing.to_numpy()))


def from_records(records: Iterable[Mapping[str, Any]]) -> Any:
    pandas = import_extra("pandas", "pandas")
    shapes = dict(_COMMON)
    columns: dict[str, list[Any]] = {name: [] for name in shapes}
    texts: dict[str, str] = {}  # so that a name is in memory once, and not once a record
    for row, record in enumerate(records):
        for name in [name for name in record if name not in columns]:
            shapes[name], columns[name] = type(record[name]), [None] * row
        for name, column in columns.items():
            value = record.get(name)
            column.append(texts.setdefault(value, value) if isinstance(value, str) else value)
    return pandas.DataFrame({n: _series(pandas, columns.pop(n), shapes[n]) for n in shapes})
