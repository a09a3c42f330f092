import itertools
import json
import subprocess
import sysconfig
from pathlib import Path

import pytest
from click.testing import CliRunner

from crashsite.cli import _crashsite

SOURCES = Path(__file__).parent / "sources"
COMPILERS = {"elf": "g++", "pe": "x86_64-w64-mingw32-g++"}


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Link a library from units such as "kernel.cpp -mavx2", in the order given."""
    folder = tmp_path_factory.mktemp("built")
    numbers, objects = itertools.count(), {}

    def compile_(kind, unit):
        if (kind, unit) not in objects:
            source, *flags = unit.split()
            output = objects[kind, unit] = folder / f"{next(numbers)}.o"
            options = [
                "-O3",
                "-fPIC",
                "-fassociative-math",
                "-fno-signed-zeros",
                "-fno-trapping-math",
            ]
            options += ["-I", sysconfig.get_path("include"), *flags]
            subprocess.run(
                [COMPILERS[kind], *options, "-c", SOURCES / source, "-o", output], check=True
            )
        return objects[kind, unit]

    def link(kind, *units, flags="-shared"):
        output = folder / f"built{next(numbers)}.{'so' if kind == 'elf' else 'dll'}"
        inputs = [compile_(kind, unit) for unit in units]
        subprocess.run([COMPILERS[kind], *inputs, *flags.split(), "-o", output], check=True)
        return output

    return link


@pytest.fixture
def cli():
    return lambda *args, **options: CliRunner().invoke(
        _crashsite, ["audit", *map(str, args)], catch_exceptions=False, **options
    )


@pytest.fixture
def audited(cli):
    def run(*args):
        done = cli(*args, "--json")
        report = json.loads(done.stdout)
        assert done.exit_code == (1 if report["findings"] else 0)
        return report

    return run
