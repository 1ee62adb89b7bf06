"""Loops that numba compiles to machine code. They run without the GIL, so threads can run them side by side.

numba is loaded at the first call, not at import, since most commands build no batches. It keeps the machine code on
disk, and compiles again only when the loop's own file changes. So a loop's helpers must be in that same file.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_unregistered_helpers: list[Callable[..., Any]] = []
_lock = threading.Lock()


def loop(function: Callable[P, T]) -> Callable[P, T]:
    """Compiles a function of numbers and NumPy arrays, when it is first called."""
    machine_code = None

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        nonlocal machine_code
        if machine_code is None:
            with _lock:
                machine_code = machine_code or _compile(function)
        return machine_code(*arguments, **keywords)

    return call


def helper(function: Callable[P, T]) -> Callable[P, T]:
    """Lets loops call this function."""
    _unregistered_helpers.append(function)
    return function


def _compile(function: Callable[..., Any]) -> Any:
    numba = _numba()
    while _unregistered_helpers:
        numba.extending.register_jitable(_unregistered_helpers.pop())
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No folder can be written, so each start compiles anew.
        return numba.njit(function, nogil=True)


def _numba() -> Any:
    """Imports numba.

    numba imports `coverage` if there is one, and fails if that is a script of the same name beside the program's.
    """
    is_hidden = sys.modules.setdefault("coverage", None) is None  # type: ignore[arg-type]
    try:
        import numba.extending
    finally:
        if is_hidden:
            del sys.modules["coverage"]
    return numba
