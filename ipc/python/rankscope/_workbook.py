"""Writes a result as an xlsx workbook, in which no value changes."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import IO, Any

from .activity import CLASSES, TIMES, Activity, ActivityKind
from .errors import import_extra

SHEET_ROWS = 1_048_576
CELL_CHARACTERS = 32_767
EXACT_BELOW = 10**15  # a spreadsheet keeps 15 digits

_HEADINGS = {  # the others are the field's name with a capital
    "startNs": "Start(us)",
    "endNs": "End(us)",
    "id": "ID",
    "deviceId": "Device ID",
    "streamId": "Stream ID",
    "correlationId": "Correlation ID",
}


def _cells(record: Activity) -> list[str | float]:
    """A Unix time has 19 digits, so it goes as text. The duration is there to calculate with."""
    cells: list[str | float] = []
    for name in record.ORDER:
        value = getattr(record, name)
        cells.append(str(Decimal(f"{value}e-3")) if name in TIMES else value)
    return [*cells, (record.endNs - record.startNs) / 1000]


def _write_row(sheet: Any, row: int, cells: Sequence[str | float]) -> None:
    for column, value in enumerate(cells):
        if not isinstance(value, str) and abs(value) < EXACT_BELOW:
            sheet.write_number(row, column, value)
            continue
        text = str(value)
        if len(text) > CELL_CHARACTERS:
            ending = f"... (cut from {len(text)} characters)"
            text = text[: CELL_CHARACTERS - len(ending)] + ending
        # XlsxWriter takes such a string for its own markup, and would copy it into the XML.
        if text.startswith("<r>") and text.endswith("</r>"):
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text)


def _open_private(path: str) -> IO[bytes]:
    """Only its owner may read the file, like the recording. A pipe or a device stays as it is."""
    file = open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb")  # noqa: SIM115 - returned
    old = os.fstat(file.fileno())
    if not stat.S_ISREG(old.st_mode):
        return file
    target = os.path.realpath(path)
    is_own = old.st_uid == os.geteuid()
    if is_own and not os.access(os.path.dirname(target), os.W_OK):
        os.fchmod(file.fileno(), 0o600)
        file.truncate()
        return file
    if is_own and not old.st_mode & 0o077:
        file.truncate()
        return file
    # Others may have it open, so a change of mode would not do.
    file.close()
    os.unlink(target)
    return open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def write(
    path: str, result: Mapping[ActivityKind, Sequence[Activity]], notes: Sequence[str]
) -> None:
    """A sheet for each kind, continued as "Kind 2" where it is full, and one for any notes."""
    xlsxwriter = import_extra("xlsxwriter", "xlsx")
    options = {"constant_memory": True, "use_zip64": True}
    with _open_private(path) as file, xlsxwriter.Workbook(file, options) as book:
        for kind, records in result.items():
            headings = [_HEADINGS.get(n, n[0].upper() + n[1:]) for n in CLASSES[kind].ORDER]
            room = SHEET_ROWS - 1
            for part, first in enumerate(range(0, len(records) or 1, room), 1):
                sheet = book.add_worksheet(kind.name if part == 1 else f"{kind.name} {part}")
                sheet.freeze_panes(1, 0)
                sheet.set_column(0, len(headings), 21)
                _write_row(sheet, 0, [*headings, "Duration(us)"])
                for row, record in enumerate(records[first : first + room], 1):
                    _write_row(sheet, row, _cells(record))
        if notes:
            sheet = book.add_worksheet("Notes")
            for row, note in enumerate(notes):
                _write_row(sheet, row, [note])
