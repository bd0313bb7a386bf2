"""What the program does for itself, and the PyTorch hook therefore leaves to it."""

from __future__ import annotations

from typing import Callable

registers = False
steps = False
numbers = False
hook_has_stepped = False
before_step: Callable[[], None] | None = None
"""The hook's, for a step that the program ends."""
