"""Starts rankscope's hook where its folder is on PYTHONPATH, then runs the module that it hides."""

import sys

# Any interpreter of the job comes here, so this file has no syntax that an old one lacks.
if sys.version_info >= (3, 9):  # noqa: UP036
    import _rankscope_hook

    _rankscope_hook.run_hidden_sitecustomize(__file__)
