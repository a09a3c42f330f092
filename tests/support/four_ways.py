"""Check that crashsite changes nothing in a suite, and that a crash costs what a failure costs.

A suite runs four ways: plain, supervised, plain with one test failing, and supervised with a
segfault in place of that failure. The first two are compared, and the last two: the exit status,
each test's outcome, the summary's counts, and every file left in the project.
"""

import contextlib
import difflib
import hashlib
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from xml.etree import ElementTree

SAME, NOTED, DIFFERS = VERDICTS = ("same", "noted", "DIFFERS")
PLUGIN = Path(__file__).with_name("planted_fault.py")
NOT_COMPARED = {".crashsite", "__pycache__", ".git", ".venv", ".tox"}

# What changes from one plain run to the next.
VARYING = [
    (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\b[0-9a-f]{32}\b|\b0x[0-9a-f]{6,}", "<id>"),
    (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]*(Z|[+-]\d\d:?\d\d)?", "<time>"),
    (r"\w{3}, \d\d \w{3} \d{4} \d\d:\d\d:\d\d GMT|\b\d\d:\d\d:\d\d[.,\d]*", "<time>"),
    (r"\b1\d{9}(\d{3}|\.\d+)?\b", "<time>"),
    (r"\b\d+\.\d+ ?(s|ms|seconds)\b", "<duration>"),
    (r"(?i)((duration|elapsed|time)\w*[\"']? ?[:=] ?[\"']?)\d[\d.e-]*", r"\1<duration>"),
    (r"\b(127\.0\.0\.1|localhost):\d+", r"\1:<port>"),
    (r"\bpytest-\d+/", "pytest-<n>/"),
]


class UnusableSuite(Exception):
    """The plain runs of a suite give nothing to compare with."""


@dataclass(frozen=True)
class Suite:
    """A project, and how to run pytest in it."""

    name: str
    # The text of each file by its path, or else a folder to copy.
    files: dict[str, str] = field(default_factory=dict)
    folder: Path | None = None
    arguments: tuple[str, ...] = ()
    # The entry points to load. None loads all that are installed.
    plugins: tuple[str, ...] | None = ()
    # The test to replace by the fault. Without it, a test calls `planted_fault.fault` itself.
    failing_test: str | None = None
    # The arguments of a run made beforehand, whose files count as the user's earlier files.
    earlier_run: tuple[str, ...] | None = None
    # By path pattern, a function that takes a file's path and returns a list of its facts.
    # With None in its place, such files are not compared.
    readers: dict = field(default_factory=dict)
    # A pattern for the parts of the terminal output to compare, besides the summary.
    printed: str | None = None
    # A note must hold one of these names to account for a difference.
    names: tuple[str, ...] = ()


@dataclass
class Result:
    """What one run left, with all that varies by chance taken out."""

    status: int | str
    outcomes: list[str]
    counts: list[str]
    files: dict[str, list[str]]
    notes: list[str]
    crashes: list[str]
    output: str


@dataclass
class Comparison:
    verdict: str
    differences: list[str]
    notes: list[str]


def coverage_facts(path):
    """The lines and branches in a data file of coverage.py."""
    lines = """select path, context, numbits from line_bits
        join file on file.id = file_id join context on context.id = context_id"""
    arcs = """select path, context, fromno, tono from arc
        join file on file.id = file_id join context on context.id = context_id"""
    with contextlib.closing(sqlite3.connect(path)) as database:
        facts = database.execute(arcs).fetchall()
        for file, context, packed in database.execute(lines):
            bits = int.from_bytes(packed, "little")
            facts += [(file, context, n) for n in range(bits.bit_length()) if bits >> n & 1]
    return sorted(str(fact) for fact in facts if not fact[0].endswith(PLUGIN.name))


READERS = {".coverage": coverage_facts}


def _text_lines(path, failures):
    data = path.read_bytes()
    if b"\0" in data:
        return [f"{len(data)} bytes, SHA-256 {hashlib.sha256(data).hexdigest()}"]
    text = data.decode(errors="backslashreplace")
    for failure in sorted(failures, key=len, reverse=True):
        text = text.replace(failure, "<failure>").replace(json.dumps(failure)[1:-1], "<failure>")
    return text.splitlines()


def _read_files(project, readers, origin, failures=()):
    """The facts of each file. Files whose names differ only by a random id are joined."""

    def steady(text):
        text = text.replace(origin, "<run>")
        for pattern, replacement in VARYING:
            text = re.sub(pattern, replacement, text)
        return text

    found = {}
    for path in project.rglob("*"):
        relative = path.relative_to(project)
        if not path.is_file() or NOT_COMPARED & set(relative.parts):
            continue
        name = relative.as_posix()
        chosen = [
            read for glob, read in [*readers.items(), *READERS.items()] if fnmatch(name, glob)
        ]
        if chosen and chosen[0] is None:
            continue
        try:
            facts = chosen[0](path) if chosen else _text_lines(path, failures)
        except (ValueError, LookupError, TypeError, SyntaxError, sqlite3.Error) as error:
            facts = [f"<unreadable: {error!r}>"]
        found.setdefault(steady(name), []).append([steady(str(fact)) for fact in facts])
    return {
        name: [line for facts in sorted(files) for line in ["<file>", *facts]]
        for name, files in found.items()
    }


def _read_junit(path):
    """Each test's outcome, and the texts of the failures."""
    outcomes, failures = [], set()
    for case in ElementTree.parse(path).iter("testcase") if path.exists() else ():
        ends = [child for child in case if child.tag in ("failure", "error", "skipped")]
        outcome = " ".join(end.get("type") or end.tag for end in ends) or "passed"
        properties = [(each.get("name"), each.get("value")) for each in case.iter("property")]
        outcomes.append(f"{case.get('classname')}::{case.get('name')} {outcome} {properties or ''}")
        for end in ends:
            if end.tag != "skipped":
                failures |= {end.text, end.get("message")} - {None, ""}
    return sorted(outcomes), failures


def _read_counts(output):
    """The counts in each summary: pytest's last line, or the last lines of pytest-sugar."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", output)
    summaries = re.findall(r"(?m)^=* ?\d+ \w.* in [\d.]+s\b.*$|^Results \(.*(?:\n +.*)*", plain)
    counts = r"(?<![\w.:])\d+ (?!in\b)[a-z]+(?: (?:passed|failed|skipped))?"
    return [count for summary in summaries for count in sorted(re.findall(counts, summary))]


def _read_run(folder, suite):
    run = json.loads((folder / "run.json").read_text())
    output = (folder / "stdout").read_text(errors="replace")
    outcomes, failures = _read_junit(folder / "junit.xml")
    record = folder / "project/.crashsite/run/crashes.json"
    findings = json.loads(record.read_bytes()) if record.exists() else {}
    return Result(
        run["status"],
        outcomes,
        _read_counts(output) + (re.findall(suite.printed, output) if suite.printed else []),
        _read_files(folder / "project", suite.readers, run["origin"], failures),
        findings.get("notes", []),
        [crash["kind"] for crash in findings.get("crashes", [])],
        output + (folder / "stderr").read_text(errors="replace"),
    )


def _changes(title, expected, actual):
    lines = list(difflib.unified_diff(expected, actual, n=0, lineterm=""))[2:]
    lines = [line[:200] for line in lines if not line.startswith("@@")]
    shown = lines[:12] + ([f"and {len(lines) - 12} more lines"] if len(lines) > 12 else [])
    return ["\n  ".join([title, *shown])] if lines else []


def compare(expected, actual, earlier, names):
    """Judge a supervised run by the plain one. `earlier` holds the files from before both."""
    differences = [
        *_changes("exit status", [str(expected.status)], [str(actual.status)]),
        *_changes("outcomes", expected.outcomes, actual.outcomes),
        *_changes("summary", expected.counts, actual.counts),
    ]
    lost = False
    for name in sorted(expected.files.keys() | actual.files.keys()):
        wanted, found = expected.files.get(name, []), actual.files.get(name, [])
        title = name + (" is missing" if not found else " is extra" if not wanted else "")
        if (Counter(earlier.get(name, [])) & Counter(wanted)) - Counter(found):
            lost = True
            title += " (earlier content is LOST)"
        differences += _changes(title, wanted, found)

    def spelling(text):
        return text.lower().replace("_", "-")

    named = any(spelling(name) in spelling(note) for name in names for note in actual.notes)
    ended = isinstance(actual.status, int)
    verdict = SAME if not differences else NOTED if named and ended and not lost else DIFFERS
    return Comparison(verdict, differences, actual.notes)


@dataclass
class FourWays:
    """The runs of one suite with one Python."""

    suite: Suite
    python: Path
    # Where the plain runs are kept. Use it again only while that Python's packages are the same.
    cache: Path
    # Whether a thread runs in pytest's process, which makes a fork unsafe.
    thread: bool = False
    timeout: float = 90

    def judge(self, crashsite):
        """Compare both pairs. With `crashsite` None, plain runs are compared with plain runs."""
        suite = self.suite
        start = self._start()
        origin = json.loads((start / "run.json").read_text())["origin"]
        earlier = _read_files(start / "project", suite.readers, origin)
        passing, failing = (self._plain(start, fault) for fault in ("", "fail"))
        if passing.outcomes == failing.outcomes:
            raise UnusableSuite(
                f"The planted failure changed no outcome:\n{failing.output[-3000:]}"
            )

        prefix = [crashsite, "run", "--"] if crashsite else []
        pairs = [
            ("With no crash", passing, ""),
            ("With a crash", failing, "crash" if crashsite else "fail"),
        ]
        total = Comparison(SAME, [], [])
        for title, expected, fault in pairs:
            with self._run(start, suite.arguments, fault, prefix) as folder:
                actual = _read_run(folder, suite)
            pair = compare(expected, actual, earlier, suite.names)
            if fault == "crash" and "segfault" not in actual.crashes:
                pair.verdict = DIFFERS
                pair.differences.append("crashes.json holds no segfault")
            total.verdict = max(total.verdict, pair.verdict, key=VERDICTS.index)
            total.differences += [f"{title}: {text}" for text in pair.differences]
            total.notes += pair.notes
        return total

    def _kept(self, purpose):
        suite = self.suite
        inputs = [suite.files, suite.folder, suite.arguments, suite.plugins, suite.failing_test]
        inputs += [suite.earlier_run, self.python, self.thread, PLUGIN.read_text(), purpose]
        return self.cache / hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]

    def _keep(self, folder, kept):
        """Copy a run into the cache, where it appears whole or not at all."""
        self.cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.cache) as partial:
            ignore = shutil.ignore_patterns("__pycache__", "four-ways-tmp")
            copy = shutil.copytree(folder, Path(partial, "run"), symlinks=True, ignore=ignore)
            with contextlib.suppress(OSError):  # Another comparison was quicker.
                copy.rename(kept)

    def _start(self):
        """The project as each of the four runs finds it."""
        suite, kept = self.suite, self._kept("start")
        if kept.exists():
            return kept
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            if suite.folder:
                ignore = shutil.ignore_patterns(*NOT_COMPARED - {".git"})
                shutil.copytree(suite.folder, folder / "project", ignore=ignore)
            for name, text in suite.files.items():
                path = folder / "project" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(textwrap.dedent(text).lstrip("\n"))
            (folder / "run.json").write_text(json.dumps({"origin": str(suite.folder or folder)}))
            if suite.earlier_run is None:
                self._keep(folder, kept)
            else:
                with self._run(folder, suite.earlier_run) as after:
                    self._keep(after, kept)
        return kept

    def _plain(self, start, fault):
        kept = self._kept(f"plain {fault}")
        if not kept.exists():
            with self._run(start, self.suite.arguments, fault) as folder:
                result = _read_run(folder, self.suite)
                if not isinstance(result.status, int):
                    raise UnusableSuite(f"A plain run took more than {self.timeout} s.")
                red = result.status != 0 and not fault and not self.suite.folder
                if red or not result.outcomes:
                    raise UnusableSuite(f"The plain run does not pass:\n{result.output[-3000:]}")
                self._keep(folder, kept)
        return _read_run(kept, self.suite)

    @contextlib.contextmanager
    def _run(self, start, arguments, fault="", prefix=()):
        """Run pytest in a fresh copy of the project, and give the folder that holds the results."""
        suite = self.suite
        with tempfile.TemporaryDirectory(prefix="four-ways-") as temporary:
            folder = Path(temporary).resolve()
            shutil.copytree(start / "project", folder / "project", symlinks=True)
            for name in ("plugin", "four-ways-tmp"):
                (folder / name).mkdir()
            shutil.copy(PLUGIN, folder / "plugin")
            inherited = ("PYTEST_", "COV_CORE_", "COVERAGE_", "PYTHONDONTWRITEBYTECODE")
            variables = {k: v for k, v in os.environ.items() if not k.startswith(inherited)}
            search = [str(folder / "plugin"), *filter(None, [variables.get("PYTHONPATH")])]
            variables |= {
                "PYTHONPATH": os.pathsep.join(search),
                "PYTHONHASHSEED": "0",
                "PYTEST_DEBUG_TEMPROOT": str(folder / "four-ways-tmp"),
                "PLANTED_FAULT": fault,
                "PLANTED_TEST": suite.failing_test or "",
                "PLANTED_THREAD": "1" if self.thread else "",
            }
            if suite.plugins is not None:
                variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            command = [*prefix, self.python, "-m", "pytest", f"--junitxml={folder}/junit.xml"]
            for plugin in (PLUGIN.stem, *(suite.plugins or ())):
                command += ["-p", plugin]
            status = self._execute([*command, *arguments], folder, variables)
            (folder / "run.json").write_text(json.dumps({"status": status, "origin": str(folder)}))
            yield folder

    def _execute(self, command, folder, variables):
        with open(folder / "stdout", "wb") as stdout, open(folder / "stderr", "wb") as stderr:
            process = subprocess.Popen(
                command,
                cwd=folder / "project",
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            return process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            return f"still running after {self.timeout} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
