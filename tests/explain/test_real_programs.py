"""Logs that real programs write as real code crashes."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from live import TOOLS, built

from crashsite.logs import read_log

HERE = Path(__file__).parent
PYTEST = f"{shlex.quote(sys.executable)} -m pytest"
TESTS = """
import atexit, concurrent.futures, ctypes, multiprocessing, os, queue, threading, time, pytest

def call():
    getattr(ctypes.CDLL(os.environ["LIBRARY"]), os.environ["FAULT"])()

@pytest.fixture
def before(): call()
@pytest.fixture
def after():
    yield
    call()

class TestTable:
    @pytest.mark.parametrize("name", ["a b"])
    def test_call(self, name): call()

def test_setup(before): pass
def test_teardown(after): pass
def test_atexit(): atexit.register(call)
def test_quit(): os._exit(3)
def test_hang(): time.sleep(1)

def test_helper():
    thread = threading.Thread(target=call)
    thread.start()
    thread.join()

def test_pool():
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(call).result()

def test_feeder():
    channel = multiprocessing.Queue()
    channel.put(threading.Lock())
    channel.get(timeout=1)

def test_worker_thread():
    thread = threading.Thread(target=lambda: {}["shard"])
    thread.start()
    thread.join()
    queue.Queue().get(timeout=0.01)

def test_quotes():
    text = '''
Fatal Python error: Segmentation fault

Current thread 0x00007f (most recent call first):
  File "a.py", line 1 in f
free(): invalid pointer
Segmentation fault (core dumped)
'''
    assert text == "Aborted (core dumped)\\nKilled\\n"
"""
CALL = "test_it.py::TestTable::test_call[a b]"


def library(*flags):
    source = HERE / "table.cpp"
    return built("libtable.so", source, ["g++", "-w", "-shared", "-fPIC", *flags, source, "-o"])


@pytest.fixture
def job(tmp_path):
    """Run a command as a CI step would, and return its log."""
    (tmp_path / "test_it.py").write_text(TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]")

    def run(command, fault="read_null", lib=None, **variables):
        env = {"PATH": "/usr/bin:/bin", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        done = subprocess.run(
            ["bash", "-c", f"{command}; echo Process completed with exit code $?."],
            cwd=tmp_path,
            env={**env, "FAULT": fault, "LIBRARY": lib or library()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        print(done.stdout.decode())
        return done.stdout

    return run


def the_crash(log):
    (crash,) = read_log(log).crashes()
    return crash


@pytest.mark.parametrize(
    ("name", "test", "phase"),
    [
        ("test_call", CALL, "call"),
        ("test_setup", "test_it.py::test_setup", "setup"),
        ("test_teardown", "test_it.py::test_teardown", "teardown"),
        ("test_helper", "test_it.py::test_helper", "call"),
        ("test_pool", "test_it.py::test_pool", "call"),
        ("test_atexit", None, "exit"),
    ],
)
def test_where_it_died(job, name, test, phase):
    crash = the_crash(job(f"{PYTEST} -v -k {name}"))
    assert (crash.kind, crash.test, crash.phase) == ("segfault", test, phase)


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("throw_in_destructor", "cpp-exception", "std::runtime_error: device lost"),
        ("free_twice", "heap-corruption", "double free"),
        ("check", "abort", "rows > 0"),
        ("trap", "illegal-instruction", "in call"),
    ],
)
def test_last_words(job, fault, kind, cause):
    crash = the_crash(job(f"{PYTEST} -s -k test_call", fault))
    assert (crash.kind, crash.test) == (kind, "test_it.py::test_call")
    assert cause in crash.cause


def test_unittest_with_crash_words_in_docstrings_and_diffs(job, tmp_path):
    (tmp_path / "test_unit.py").write_text(
        "import ctypes, unittest\n"
        "class Quoting(unittest.TestCase):\n"
        "    def test_diff(self):\n"
        "        'free(): invalid pointer'\n"
        "        self.assertEqual('Killed\\nBus error\\n', 'exit code 139\\nBus error\\n')\n"
        "class Reading(unittest.TestCase):\n"
        "    def test_row(self):\n"
        "        'Reads a row.'\n"
        "        ctypes.string_at(0)\n"
    )
    log = read_log(job(f"{sys.executable} -m unittest -v test_unit.Quoting"))
    assert (log.evidence, log.notes) == ([], [])
    crash = the_crash(job(f"{sys.executable} -m unittest -v test_unit"))
    assert (crash.kind, crash.test) == ("segfault", "test_unit.Reading::test_row")


def test_an_exit_in_mid_test(job):
    crash = the_crash(job(f"{PYTEST} -v -k test_quit"))
    assert (crash.kind, crash.exit_code) == ("abnormal-exit", 3)


def test_a_failure_that_quotes_a_crash(job):
    assert read_log(job(f"{PYTEST} -vv -l -k test_quotes")).evidence == []


@pytest.mark.parametrize("options", ["", "-sv", "--tb=native", "-p xdist -n1"])
def test_hidden_exceptions(job, options):
    crashes = read_log(job(f"{PYTEST} {options} -k 'feeder or worker_thread'")).crashes()
    assert [(c.test, c.fatal, c.message) for c in crashes] == [
        ("test_it.py::test_feeder", False, "TypeError: cannot pickle '_thread.lock' object"),
        ("test_it.py::test_worker_thread", False, "KeyError: 'shard'"),
    ]


def test_xdist_and_its_junit_file(job, tmp_path):
    log = job(f"{PYTEST} -p xdist -n1 --junitxml=out.xml -k 'test_call or setup or quit'")
    crashes = read_log(log).crashes()
    assert {(c.test, c.kind, c.phase) for c in crashes} == {
        (CALL, "segfault", "call"),
        ("test_it.py::test_setup", "segfault", "setup"),
        ("test_it.py::test_quit", "abnormal-exit", None),
    }
    assert [e.test for e in read_log(tmp_path / "out.xml").evidence] == [c.test for c in crashes]


@pytest.mark.parametrize(("method", "fatal"), [("thread", True), ("signal", False)])
def test_pytest_timeout(job, method, fatal):
    crash = the_crash(job(f"{PYTEST} -p timeout --timeout .2 --timeout-method {method} -k hang"))
    assert (crash.signature, crash.fatal) == ("timeout: test_it.py:test_hang", fatal)


def test_a_slow_test_that_faulthandler_dumps(job):
    log = read_log(job(f"{PYTEST} -v -o faulthandler_timeout=.2 -k hang"))
    assert log.evidence == []
    assert log.notes == ["Stacks were dumped at a time limit, but the tests went on."]


def test_gdb_python_314_and_run_give_one_signature(job):
    gdb = "gdb -q -batch -ex 'set width 70' -ex run -ex 'thread apply all bt' --args"
    commands = (
        f"{gdb} {PYTEST} -k test_helper",
        f"{TOOLS}/python3.14t/bin/python -m pytest -k test_call",
        f"{sys.executable} -m crashsite run -- {PYTEST} -k test_call",
    )
    signatures = {the_crash(job(command)).signature for command in commands}
    assert signatures == {"segfault: libtable!store::Table::get"}


def test_address_sanitizer(job):
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    log = job(
        f"LD_PRELOAD={runtime} {PYTEST} -sv -k test_call",
        "use_after_free",
        library("-g", "-fsanitize=address"),
        ASAN_OPTIONS="detect_leaks=0:color=always",
    )
    crash = the_crash(log)
    assert (crash.signature, crash.test) == ("use-after-free: use_after_free", CALL)


def test_valgrind(job):
    call = "import ctypes, os; getattr(ctypes.CDLL(os.environ['LIBRARY']), os.environ['FAULT'])()"
    crash = the_crash(job(f"valgrind -q {sys.executable} -S -c {shlex.quote(call)}"))
    assert crash.signature == "segfault: libtable!store::Table::get"


def test_rust(job):
    source = HERE / "index.rs"
    lib = built("libindex.so", source, ["rustc", "-g", "--crate-type=cdylib", source, "-o"])
    crash = the_crash(job(f"{PYTEST} -sv -k test_call", "past_the_end", lib))
    assert (crash.kind, crash.test) == ("abort", CALL)
    assert "index out of bounds" in crash.cause


@pytest.mark.parametrize(("options", "ci"), [("", "true"), ("-sv", ""), ("--tb=no", "")])
def test_what_run_printed_is_read_back_once(job, tmp_path, options, ci):
    run = f"{sys.executable} -m crashsite run --out out -- {PYTEST} --junitxml=out.xml {options}"
    log = job(f"{run} -k 'test_call or setup or pool or quit'", "throw_in_destructor", CI=ci)
    found = json.loads((tmp_path / "out/crashes.json").read_bytes())
    live = sorted((c["test"], c["signature"], c["cause"]) for c in found["crashes"])
    assert len(live) == 4
    stamped = b"".join(b"2026-01-02T03:04:05.6Z " + line for line in log.splitlines(True))
    for source in (log, stamped, tmp_path / "out/crashes.json"):
        assert sorted((c.test, c.signature, c.cause) for c in read_log(source).crashes()) == live
    junit = read_log(tmp_path / "out.xml").crashes()
    assert sorted(crash.test for crash in junit) == [test for test, _, _ in live]
    if ci:
        assert read_log(stamped).environment.packages == found["environment"]["packages"]


@pytest.mark.parametrize(
    ("program", "signature"),
    [
        ("lldb", "segfault: libdebug!store::Table::get"),
        ("tox", "segfault: SIGSEGV in test_n.py::TestA::test_die[a b]"),
    ],
)
def test_recorded_output(program, signature):
    assert the_crash(HERE / f"recorded/{program}.txt").signature == signature
