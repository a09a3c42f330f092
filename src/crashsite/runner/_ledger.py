"""The crashes of a run: diagnosed, redacted, and on disk as soon as they are known."""

from __future__ import annotations

import os
import shlex
import subprocess
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

import click
import msgspec

from crashsite import environment, render
from crashsite.agent import protocol
from crashsite.agent.position import Position
from crashsite.config import load_knowledge
from crashsite.diagnose import BUILT_IN, diagnose, is_python_noise
from crashsite.environment.source import hash_frames
from crashsite.errors import UserError
from crashsite.model import Crash, Environment, Evidence, Findings, PythonFrame
from crashsite.redact import Redactor
from crashsite.runner._output import Output
from crashsite.runner._processes import Process
from crashsite.runner._remains import complete

if TYPE_CHECKING:
    from crashsite.runner._run import Run

_WRITING_SHARE = 0.1
_QUICK_WRITE = 0.02


class Ledger:
    def __init__(self, run: Run, out: Output) -> None:
        self._run, self._out = run, out
        self._known: tuple[int, Redactor] | None = None
        self._crashes: list[Crash] = []
        self._once: set[tuple[object, ...]] = set()
        self._environments: dict[int, Environment] = {}
        self._environment: Environment | None = None
        self._write_seconds = 0.0
        self._write_due = False
        try:
            self._knowledge = load_knowledge()
        except UserError as error:
            self._knowledge = BUILT_IN
            run.note(f"The project's settings were not used: {error}")

    def _redactor(self) -> Redactor:
        """It is made anew when the command has set more variables."""
        variables = self._run.variables.ever()
        if self._known is None or self._known[0] != len(variables):
            command = self._run.options.command
            self._known = len(variables), Redactor(others=variables, command=command)
        return self._known[1]

    def add_death(
        self, process: Process, status: int, place: Position | None, starved: bool
    ) -> None:
        run = self._run
        evidence = complete(process, status, place, run.workspace, run.console)
        evidence.out_of_memory |= starved and process.evidence is None
        process.crash = self.add(evidence, process)
        process.crash["output"] = {
            name: run.workspace.captured(process.pid, fd)
            for fd, name in ((1, "stdout"), (2, "stderr"))
        }
        if place and place.unsaved:
            where = f" before {place.node}" if place.node else ""
            run.note(f"Coverage of the {place.unsaved} tests{where} was lost with the process.")
        if (
            evidence.role == "main"
            and not (process.session or process.interpreter)
            and _is_pytest(evidence)
        ):
            run.note("The tests were not resumed: this Python ignores or lacks our PYTHONPATH.")

    def add(self, evidence: Evidence, process: Process) -> dict[str, Any]:
        """Record a crash, and return it as the agent reports it."""
        redactor = self._redactor()
        place = self._environment_of(process, redactor)
        self._environment = self._environment or place
        own = (f for f in evidence.python_stack if not is_python_noise(f, self._knowledge))
        evidence.line_hashes = hash_frames(own)
        if not evidence.test:
            join = subprocess.list2cmdline if os.name == "nt" else shlex.join
            evidence.command = join(redactor.command(self._run.options.command))
        crash = diagnose(evidence, place, self._knowledge, redactor)
        crash.environment = None if place == self._environment else place
        # Each worker meets the same crash in collection, and a successor may meet it again.
        key = (process.session, crash.test, crash.phase, crash.group)
        if key not in self._once:
            if process.session and (crash.phase == "collection" or not crash.test):
                self._once.add(key)
            # A search needs the real id to run the test again. It masks its own results.
            real = msgspec.structs.replace(crash, test=evidence.test)
            self._crashes.append(real if self._run.trial else crash)
            self._save_soon()
        if process.session and evidence.test and crash.kind != "exception":
            process.session.crashed_tests.append(evidence.test)
        trial = self._run.trial
        if trial and process.session and crash.fatal and trial.is_decided_by(crash.group):
            process.session.can_resume = False
        body = render.describe(crash, verbose=self._run.options.verbose, knowledge=self._knowledge)
        kind = f"{crash.kind} (known)" if crash.known_issue else crash.kind
        return {
            "test": evidence.test,
            "phase": evidence.phase,
            "text": f"{render.headline(crash)}\n{body}",
            "summary": f"crashsite: {kind}: {render.printable(crash.cause)}",
            "output": {},
            "files": [frame.file for frame in evidence.python_stack],
            "frames": [(frame.file, frame.function) for frame in evidence.python_stack],
            "hooks": [(f.file, f.function) for f in evidence.python_stack if _is_reporting(f)],
        }

    def _environment_of(self, process: Process | None, redactor: Redactor) -> Environment:
        """That of a process, or without one that of the command's main Python."""
        line = (process, *process.ancestors()) if process else ()
        known = (p.session.interpreter if p.session else p.interpreter for p in line)
        found = self._installation(next(filter(None, known), self._run.interpreter))
        logs = map(self._run.variables.of, [*(p.pid for p in line), self._run.variables.main])
        variables = environment.recorded_variables(
            next((x for x in logs if x is not None), os.environ)
        )
        return redactor.record(msgspec.structs.replace(found, variables=variables))

    def _installation(self, interpreter: dict[str, Any]) -> Environment:
        key = hash(repr(interpreter))
        if key not in self._environments:
            found = msgspec.to_builtins(environment.record(interpreter, {}))
            if emulation := self._run.emulation:
                found |= {"cpu": emulation.cpu, "cpu_features": emulation.features}
            self._environments[key] = msgspec.convert(found, Environment)
        return self._environments[key]

    def prepare(self) -> None:
        """Record the environment while the tests run, and not after them."""
        self._installation(self._run.interpreter)

    def _save_soon(self) -> None:
        """At once, until the file has grown so long that writing it would slow the run."""
        if self._write_seconds < _QUICK_WRITE:
            self._save()
        elif not self._write_due:
            self._write_due = True
            self._run.loop.later(self._write_seconds / _WRITING_SHARE, self._save)

    def _save(self, status: int | None = None) -> Findings:
        started = monotonic()
        # The record of a quiet run holds no text of the tests, whose secrets may be thousands.
        quiet = not (self._crashes or self._run.notes or self._run.trial)
        redactor = Redactor(command=self._run.options.command) if quiet else self._redactor()
        findings = Findings(
            crashes=self._crashes,
            notes=redactor.tree(self._run.notes),
            command=redactor.command(self._run.options.command),
            exit_status=status,
            environment=self._environment or self._environment_of(None, redactor),
        )
        try:
            if self._run.trial:
                self._run.trial.leave_secrets(redactor.secrets)
            self._out.write(msgspec.json.encode(findings))
        except OSError as error:
            folder = self._out.folder
            self._run.note(f"crashes.json could not be written to {folder}: {error.strerror}.")
            findings.notes.append(self._run.notes[-1])
        self._write_seconds, self._write_due = monotonic() - started, False
        return findings

    def close(self, status: int) -> None:
        if self._crashes and self._run.watcher.refusal:
            self._run.note(f"There are no native stacks ({self._run.watcher.refusal}).")
        if self._out.is_shared():
            self._run.note(
                "Another run used the same output folder at the same time. crashes.json holds "
                "the run that ended last, and each run has a crashes-*.json of its own."
            )
        findings = self._save(status)
        known = []
        if findings.crashes and self._run.options.store:
            with suppress(ImportError):  # Python can be built without sqlite3.
                from crashsite.store import remember_run

                known = remember_run(findings, self._knowledge)
        text = render.summary(
            findings.crashes,
            findings.notes + known,
            verbose=self._run.options.verbose,
            knowledge=self._knowledge,
        )
        with suppress(OSError):
            if text:
                color = False if os.environ.get("NO_COLOR") else None
                click.echo(f"\n{text}", err=True, color=color)
            if os.environ.get("CI", "").lower() not in ("", "0", "false"):
                for index, crash in enumerate(findings.crashes):
                    line = render.ci_line(crash, None if index else findings.environment)
                    click.echo(line, err=True)
        # A run that is kept out of the store is one of an experiment's many.
        if (
            findings.crashes
            and self._run.options.store
            and os.environ.get("GITHUB_ACTIONS") == "true"
        ):
            self._tell_github(findings)

    def _tell_github(self, findings: Findings) -> None:
        from crashsite.render import github

        workspace = os.environ.get("GITHUB_WORKSPACE") or "."
        with suppress(OSError):
            for line in github.annotations(findings.crashes, workspace, self._knowledge):
                click.echo(f"{line}\n".encode(), err=True, nl=False)
            if path := os.environ.get("GITHUB_STEP_SUMMARY"):
                try:
                    github.add_summary(path, findings, self._knowledge)
                except OSError as error:
                    click.echo(
                        f"crashsite: no job summary was written: {error.strerror}.", err=True
                    )


def _is_reporting(frame: PythonFrame) -> bool:
    return frame.function in protocol.REPORTING_HOOKS


def _is_pytest(evidence: Evidence) -> bool:
    return any("_pytest" in frame.file for frame in evidence.python_stack)
