"""The benchmarks still import, and those that check results fail when one is wrong."""

import subprocess
import sys

import pytest
from live import ROOT

FAULTS = """
import faults, runpy
faults.mishaps.check = lambda project, seed: 1 / (seed - {bad})
sys.argv[1:] = ["3"]
runpy.run_module("faults", run_name="__main__")
"""
# A real suite, whose first test is skipped only under crashsite.
SUITES = """
import suites
suites.python = lambda: sys.executable
suites.SUITES["ours"] = "mixed.py"
suites.MIXED = '''
import pytest, sys
@pytest.mark.skipif(any("crashsite" in x for x in sys.modules), reason="")
def test_it(): pass
def test_other(): pass
'''
suites.os.sched_getaffinity = lambda pid: [min(CORES)] * 2
sys.exit(suites.main(["ours"]))
"""


def run(code):
    start = "import os, sys; sys.path.insert(0, ''); CORES = os.sched_getaffinity(0)\n"
    command = [sys.executable, "-c", start + code]
    return subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)


def test_every_benchmark_imports():
    names = sorted(path.stem for path in ROOT.glob("benchmarks/*.py"))
    done = run(f"import {', '.join(names)}")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("bad", "status"), [(1, 1), (9, 0)])
def test_a_broken_promise_fails_the_fault_benchmark(bad, status):
    done = run(FAULTS.format(bad=bad))
    assert done.returncode == status and done.stdout.count("1 of 1 runs") == status


def test_an_outcome_that_differs_fails_the_suite_benchmark():
    done = run(SUITES)
    assert done.returncode == 1 and "The results differ for: ours" in done.stderr
