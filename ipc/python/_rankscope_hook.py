"""Runs as Python starts. With RANKSCOPE_HOOK=1, it registers a rank and waits for `import torch`.

Every Python process of a job pays for this file, so it imports next to nothing until it must.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType
    from typing import Any, Callable

_RANK_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")

_warned: set[str] = set()


def warn(what: str, cause: object) -> None:
    """Once for each `what`. Not through `warnings`, which a job may have turned into errors."""
    if what not in _warned and sys.stderr:
        _warned.add(what)
        try:  # noqa: SIM105 - contextlib is slow to import
            sys.stderr.write(f"rankscope: warning: not recording {what}: {cause}\n")
        except (OSError, ValueError):
            pass


def warn_of(what: str, error: Exception) -> None:
    warn(what, f"{type(error).__name__}: {error}".splitlines()[0])


def attempt(what: str, action: Callable[..., object], *arguments: object) -> object:
    """Turns an exception into a warning: our bugs and PyTorch's changes must not stop a job."""
    try:
        return action(*arguments)
    except Exception as error:
        warn_of(what, error)
        return None


def hidden_from_warnings(code: CodeType) -> CodeType:
    """`stacklevel` does not count a frame whose file name has "importlib" and "_bootstrap"."""
    return code.replace(co_filename=f"{code.co_filename} (as importlib._bootstrap)")


class _ImportWatcher:
    """A meta path finder that delegates, and runs actions once a module has been executed."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[tuple[str, Callable[[ModuleType], object]]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another watcher of this sort may ask us in turn.
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = (f for f in sys.meta_path if hasattr(f, "find_spec"))
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            attempt(name, self._watch_loader, name, spec.loader)
        return spec

    def _watch_loader(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # an archive has one loader for all its modules
                loader.exec_module = execute
                for what, action in self.waiting.pop(name, ()):
                    attempt(what, action, module)

        exec_module.__code__ = hidden_from_warnings(exec_module.__code__)
        loader.exec_module = exec_module


_watcher = _ImportWatcher()


def when_imported(name: str, what: str, action: Callable[[ModuleType], object]) -> None:
    """Gives the module to `action` once the program has imported it. `what` is for a warning."""
    if name in sys.modules:
        attempt(what, action, sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append((what, action))
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def _register() -> None:
    from rankscope import _gc, _native

    if _native.register_if_trainer():
        _gc.watch()


def _hook_torch(torch: ModuleType) -> None:
    from rankscope import _torch

    _torch.install(torch)


def _start() -> None:
    switch = os.environ.get("RANKSCOPE_HOOK", "").strip().lower()
    if switch in _ON:
        when_imported("torch", "PyTorch", _hook_torch)
        if any(name in os.environ for name in _RANK_VARIABLES):
            attempt("this process", _register)
    elif switch not in _OFF:
        warn("this process", f"RANKSCOPE_HOOK must be 1 or 0, not {switch!r}")


_start()
