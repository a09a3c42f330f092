"""The start of a pytest session: decide what this process is, and add the plugins for that."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import connection, host, interpreter, protocol
from ..process import forking, keeper
from .plugin import Watch
from .recorder import Recorder

_RUNNER_MODULES = ("_pytest.", "runpy", "importlib.")


def prepare(original: Callable[..., Any], args: Any, plugins: Any, options: dict[str, Any]) -> Any:
    """Stands in for pytest's `_prepareconfig`."""
    ours: list[Any] = []
    if not host.in_pytest and protocol.OWNER not in os.environ:
        try:
            ours = _plugins(sys._getframe(2), args, plugins)
        except Exception as error:
            connection.ask("give_up", reason=repr(error))
    if not ours:
        return original(args, plugins, **options)
    watch: Watch = ours[0]
    if connection.settings.get("trial"):
        from .trial import Trial

        ours.append(Trial(watch.session, _script(sys._getframe(2)) is not None))
    try:
        return original(args, [*(plugins or ()), *ours], **options)
    except BaseException:
        watch.finish()
        raise


def _plugins(caller: FrameType, args: Any, plugins: Any) -> list[Any]:
    controller = os.environ.pop(protocol.CONTROLLER, None)
    if caller.f_globals.get("__name__") == "__channelexec__":
        name = os.environ.get("PYTEST_XDIST_WORKER")
        order = controller and connection.ask("worker", session=int(controller), name=name)
        return [Watch(order)] if order else []

    if caller.f_globals.get("__name__") != "_pytest.config":
        return []  # A tool that only wants to read the configuration.
    succeeds = os.environ.pop(protocol.SUCCESSOR, None)
    session = int(succeeds) if succeeds else _begin(caller, args, plugins)
    order = None if session is None else connection.ask("join", session=session)
    if not order:
        return []
    watch = Watch(order)
    recorder = Recorder(watch, order)
    if not order["resumed"]:
        return [watch, recorder]

    from .restart import Restart

    return [watch, recorder, Restart(watch, recorder, order)]


def _begin(caller: FrameType, args: Any, plugins: Any) -> int | None:
    """Leave a keeper behind, and return in the process that is to run the tests."""
    script = _script(caller)
    obstacle = forking.obstacle() or forking.native_threads()
    in_place = bool(obstacle and script)
    args = sys.argv[1:] if args is None else args
    if not isinstance(args, (list, os.PathLike)):
        return None
    session: int | None = connection.ask(
        "begin",
        interpreter=interpreter.describe(),
        script=script,
        in_place=in_place,
        obstacle=obstacle,
        launch={
            "args": [str(arg) for arg in args] if isinstance(args, list) else [os.fspath(args)],
            "plugins": [plugin for plugin in plugins or () if type(plugin) is str],
            "argv": [str(arg) for arg in sys.argv],
            "path": [str(entry) for entry in sys.path],
        },
    )
    if session is None:
        return None
    if obstacle is None:
        keeper.keep(session, forking.Forker())
    else:
        from ..process import spawning

        if in_place:
            spawning.start_standby(session)
        else:
            keeper.keep(session, spawning.Spawner(session))
    return session


def _script(caller: FrameType) -> str | None:
    """The place in the user's own program that called pytest, if there is one."""
    frames = [frame for frame, _ in traceback.walk_stack(caller)]
    foreign = [f for f in frames if not f.f_globals.get("__name__", "").startswith(_RUNNER_MODULES)]
    if any("console_main" in frame.f_code.co_name for frame in frames):
        del foreign[:1]  # pytest's own `__main__`, or its launcher.
    return f"{foreign[0].f_code.co_filename}:{foreign[0].f_lineno}" if foreign else None
