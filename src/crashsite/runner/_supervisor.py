"""A run from its start to its exit status."""

import os
import signal
from contextlib import suppress
from functools import partial
from time import monotonic

from crashsite.agent.descriptors import fill_standard_streams
from crashsite.errors import UserError
from crashsite.runner._options import Options
from crashsite.runner._output import Output
from crashsite.runner._patrol import Patrol
from crashsite.runner._processes import Process
from crashsite.runner._requests import Requests
from crashsite.runner._run import INTERRUPTS, Run, signals
from crashsite.runner._server import Server
from crashsite.runner._watchdog import Watchdog
from crashsite.runner._workspace import Workspace

_RELAYED = INTERRUPTS | signals("SIGUSR1", "SIGUSR2")
_GRACE = 10
"""Seconds for interrupted tests to write their reports, once the command itself has gone."""


def supervise(options: Options) -> int:
    """Run the command. Returns its status, which is negative if a signal is to end us too.

    It takes over this process's signals and children, so call it in a process of its own.
    """
    if options.dump and os.name != "nt":
        raise UserError("--dump is for Windows. Here, `ulimit -c unlimited` leaves a core file.")
    fill_standard_streams()
    out = Output(options.out)
    try:
        workspace = Workspace(shareable=not options.cpu)
    except OSError as error:
        raise UserError(f"cannot make a temporary folder: {error}") from None
    watchdog = Watchdog(workspace)
    try:
        return _Supervisor(Run(options, workspace, out), watchdog).supervise()
    finally:
        watchdog.dismiss()
        workspace.remove()
        out.close()


class _Supervisor:
    def __init__(self, run: Run, watchdog: Watchdog) -> None:
        self._run, self._watchdog = run, watchdog
        self._patrol = Patrol(run)

    def supervise(self) -> int:
        run = self._run
        self._start()
        run.loop.later(0.15, run.warm_up)
        run.loop.later(1, lambda: run.ledger.prepare())
        run.loop.every(0.05, self._patrol.check)
        run.loop.run_until(self._is_over)
        assert run.status is not None
        interrupted = bool(run.interrupts) and (run.status != 0 or run.interrupted())
        if interrupted:
            self._wind_down()
        run.loop.call(self._patrol.find_dead)
        for session in list(run.sessions.values()):
            session.dismiss_helpers()
        run.loop.call(partial(run.watcher.close, kill=interrupted))
        run.console.close()

        status = run.status if run.status >= 0 else 128 - run.status
        if run.crashed and not status:
            status = 1
            run.note("The command gave status 0 in spite of the crash, so crashsite gives 1.")
        try:
            run.ledger.close(status)
        except Exception as error:
            with suppress(OSError):
                os.write(2, f"crashsite: the findings could not be written: {error!r}\n".encode())
        return run.status if -run.status in INTERRUPTS and not run.root.crash else status

    def _start(self) -> None:
        run = self._run
        server = Server(run.loop, run.workspace.socket, Requests(run, self._relay).handle)
        threads = 2 if run.emulation else 1  # QEMU has one of its own.
        facts = {"fork": run.watcher.can_fork, "descriptors": _inherited(), "threads": threads}
        run.workspace.install_agent({**server.settings, **facts, "trial": run.options.trial})
        for number in _RELAYED:
            if signal.getsignal(number) != signal.SIG_IGN:
                run.loop.on_signal(number, partial(self._signalled, number))
        command, environ = run.options.command, run.workspace.environment()
        if run.trial:
            environ |= run.trial.environ
            run.loop.every(0.5, run.trial.leave_if_orphaned)
        try:
            pid = run.watcher.start(command, environ, run.console.streams)
        except OSError as error:
            reason = "no such command" if isinstance(error, FileNotFoundError) else error.strerror
            raise UserError(f"cannot run {command[0]!r}: {reason}") from None
        run.root = run.processes[pid]
        run.root.is_root = True
        if run.emulation and not run.watcher.traced:
            run.watcher.kill(pid)
            raise UserError(f"--cpu needs ptrace ({run.watcher.refusal or 'it is switched off'}).")
        if run.watcher.traced and not run.emulation:
            run.workspace.mark_traced()
        run.console.start()

    def _is_over(self) -> bool:
        run = self._run
        due = run.unsettled or any(session.is_due() for session in run.sessions.values())
        return run.status is not None and not due

    def _signalled(self, number: int) -> None:
        run = self._run
        standing_in = [s.active for s in run.sessions.values() if s.in_place and s.resumed]
        for target in standing_in or [run.root if run.status is None else None]:
            self._relay(number, target)

    def _relay(self, number: int, target: Process | None) -> None:
        if number in INTERRUPTS:
            self._run.interrupts[number] = monotonic()
        if not self._watchdog.saw(number) and target:
            self._run.watcher.signal(target.pid, number)

    def _wind_down(self) -> None:
        """A shell dies of a signal without passing it on."""
        run = self._run
        number = max(run.interrupts, key=run.interrupts.__getitem__)
        for session in run.sessions.values():
            session.doomed = True
            if session.active and not self._watchdog.saw_last:
                run.watcher.signal(session.active.pid, number)
        deadline = monotonic() + _GRACE
        run.loop.run_until(lambda: not run.sessions or monotonic() > deadline)


def _inherited() -> list[int]:
    """The descriptors that the command gets from our caller, such as make's job server."""
    found = []
    with suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if os.get_inheritable(fd):
                    found.append(fd)
    return found
