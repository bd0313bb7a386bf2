"""What `Monitor` and the client raise and warn with."""

from __future__ import annotations

import importlib
from typing import Any


class RankscopeError(Exception):
    """Its text names the cause and the remedy."""


class NoMonitorError(RankscopeError):
    """Nothing listens on the monitor's socket."""


class RankscopeWarning(UserWarning):
    """Records were lost, or a trace lacks something."""


def import_extra(module: str, extra: str) -> Any:
    """An optional dependency, or an ImportError that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"pip install 'rankscope[{extra}]', or pip install {module}"
        raise ImportError(f"this needs {module} ({error}): {remedy}", name=module) from error
