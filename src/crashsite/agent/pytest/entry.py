"""The start of a pytest session: decide what this process is, and add the plugins for that."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from .. import compat, connection, host, interpreter, protocol
from ..process import forking, keeper
from .plugin import Watch
from .recorder import Recorder
from .unsupported import step_aside

_RUNNER_MODULES = ("_pytest.", "runpy", "importlib.")


def prepare(original: Callable[..., Any], args: Any, plugins: Any, options: dict[str, Any]) -> Any:
    """Begin a session: `original` makes pytest's configuration, here with our plugins added."""
    ours: list[Any] = []
    caller = next(
        f for f in compat.frames() if not f.f_globals.get("__name__", "").startswith("_crashsite")
    )
    if not host.in_pytest and protocol.OWNER not in os.environ:
        try:
            ours = _plugins(caller, args, plugins)
        except Exception as error:
            step_aside(f"its start raised {error!r}")
    if not ours:
        return original(args, plugins, **options)
    watch = next(each for each in ours if isinstance(each, Watch))
    if connection.settings.get("trial"):
        from .trial import Trial

        ours.append(Trial(watch.session, _script(caller) is not None))
    try:
        return original(args, [*(plugins or ()), *ours], **options)
    except BaseException:
        watch.finish()
        raise


def _plugins(caller: FrameType, args: Any, plugins: Any) -> list[Any]:
    controller = os.environ.pop(protocol.CONTROLLER, None)
    if caller.f_globals.get("__name__") == compat.WORKER_MODULE:
        name = os.environ.get("PYTEST_XDIST_WORKER")
        order = controller and connection.ask("worker", session=int(controller), name=name)
        if not order:
            return []
        from .xdist_worker import Worker

        watch = Watch(order)
        worker = Worker(watch, order)
        return [watch, worker, *filter(None, [watch.handover])]

    if caller.f_globals.get("__name__") != compat.CONFIG_MODULE:
        return []  # A tool that only wants to read the configuration.
    succeeds = os.environ.pop(protocol.SUCCESSOR, None)
    session = int(succeeds) if succeeds else _begin(caller, args, plugins)
    order = None if session is None else connection.ask("join", session=session)
    if not order:
        return []
    watch = Watch(order)
    recorder = Recorder(watch, order)
    if not order["resumed"]:
        return [recorder, watch]

    from .restart import Restart

    restart = Restart(watch, recorder, order)
    return [recorder, watch, restart, restart.handover]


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
