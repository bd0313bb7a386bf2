"""Starts rankscope's hook where its folder is on PYTHONPATH, then runs the module that it hides."""

# Any interpreter of the job comes here, so this file has no syntax that Python 2.7 lacks.
# ruff: noqa: UP036

import os
import sys


def _has_copy_of_this_file(folder):
    # type: (str) -> bool
    """Several installations, of any version, may be on the path."""
    try:
        with open(os.path.join(folder, "sitecustomize.py"), "rb") as source:
            return source.readline().startswith(b'"""Starts rankscope\'s hook')
    except EnvironmentError:  # noqa: UP024
        return False


def _run_hidden_module():
    # type: () -> None
    """Imports the sitecustomize that Python would have found without ours."""
    own_folder = os.path.realpath(os.path.dirname(__file__))
    folders = [folder for folder in sys.path if os.path.realpath(folder) != own_folder]
    folders = [folder for folder in folders if not _has_copy_of_this_file(folder)]
    if sys.version_info >= (3, 5):
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec("sitecustomize", folders)
        if spec and spec.loader:
            from importlib.util import module_from_spec

            module = sys.modules["sitecustomize"] = module_from_spec(spec)
            spec.loader.exec_module(module)
    else:
        import pkgutil

        for importer in filter(None, map(pkgutil.get_importer, folders)):
            loader = importer.find_module("sitecustomize")
            if loader:
                loader.load_module("sitecustomize")
                return


if sys.version_info >= (3, 9):
    import _rankscope_hook  # noqa: F401

_run_hidden_module()
