"""With plugins and conftests that keep state, a crash costs no more than a failure.

This is a quick slice of the table that benchmarks/plugins.py makes.
"""

import sys
from pathlib import Path

import pytest
from four_ways import DIFFERS, FourWays
from plugin_samples import SAMPLES

SUITES = {sample.suite.name: sample.suite for sample in SAMPLES}
FORKED = [
    "pytest-cov",
    "pytest-xdist --dist loadgroup",
    "syrupy",
    "allure-pytest",
    "pytest-benchmark",
    "pytest-dependency",
    "conftest incremental marker",
]
FRESH = ["syrupy", "conftest golden-file pruner"]


@pytest.mark.parametrize(
    ("name", "way"), [(name, "forked") for name in FORKED] + [(name, "fresh") for name in FRESH]
)
def test_nothing_differs_silently(name, way, tmp_path):
    python = Path(sys.executable)
    runs = FourWays(SUITES[name], python, tmp_path, thread=way == "fresh", timeout=60)
    result = runs.judge(python.with_name("crashsite"))
    assert result.verdict != DIFFERS, "\n".join(result.differences + result.notes)
