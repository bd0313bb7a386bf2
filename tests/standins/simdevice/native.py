"""Loads the extension module from the build directory."""

import importlib.util
import os
from pathlib import Path

import torch.distributed  # noqa: F401 (it loads the libraries and the classes that ours builds on)

ROOT = Path(__file__).resolve().parents[3]


def _load():
    builds = (os.environ.get("RANKSCOPE_BUILD", "build"), "build")
    for build in builds:
        path = ROOT / build / "tests/standins/_simdevice.so"
        if path.exists():
            spec = importlib.util.spec_from_file_location("_simdevice", path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise ImportError(f"{path} is missing; run `make simdevice`")


native = _load()
