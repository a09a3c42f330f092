"""Hook wrappers in pluggy's new style, which costs half as much, where there is one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

import pluggy
import pytest


def outermost_wrapper(function: Callable[..., Generator[None, Any, Any]]) -> Any:
    """For a wrapper that changes neither the result nor an exception."""
    if hasattr(pluggy, "Result"):
        return pytest.hookimpl(wrapper=True, tryfirst=True)(function)

    def old_style(*args: Any) -> Generator[None, Any, None]:
        steps = function(*args)
        next(steps)
        outcome = yield
        if outcome.excinfo is None:
            with suppress(StopIteration):
                steps.send(outcome.get_result())

    old_style.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return pytest.hookimpl(hookwrapper=True, tryfirst=True)(old_style)
