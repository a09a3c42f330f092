"""A reporting hook that crashed would do so again in each successor, so it is left out."""

from __future__ import annotations

from typing import Any

import pytest

from .. import compat, connection, protocol


def drop(config: pytest.Config, crashes: list[dict[str, Any]]) -> None:
    calls = {(file, function) for crash in crashes for file, function in crash["hooks"]}
    for name in protocol.REPORTING_HOOKS if calls else ():
        caller = getattr(config.hook, name)
        for hook in caller.get_hookimpls():
            code = getattr(hook.function, "__code__", None)
            theirs = code and not hook.function.__module__.startswith(("_pytest", "_crashsite"))
            if (
                code
                and theirs
                and (code.co_filename, code.co_name) in calls
                and compat.remove_hook(caller, hook.plugin)
            ):
                text = f"{name} of {code.co_filename} crashed, and was left out from then on."
                connection.ask("note", text=text)
