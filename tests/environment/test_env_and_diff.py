import json
import os
import subprocess
import sys
import venv

import pytest

from crashsite.environment import compare
from crashsite.logs import read_environment

COLLECT_ENV = """
PyTorch version: {torch}
CUDA used to build PyTorch: 12.4
OS: Ubuntu 22.04.4 LTS (x86_64)
GCC version: Could not collect
Python version: 3.12.3 (main, Apr 10 2024) [GCC 11.4.0] (64-bit runtime)
GPU models and configuration:
GPU 0: NVIDIA L4
Nvidia driver version: {driver}
Model name:      Xeon
Flags:           fpu sse2 avx2 {flags}
[pip3] attrs=={attrs}
[pip3] torch=={torch}
"""
GOOD = COLLECT_ENV.format(torch="2.6.0", driver="550.54", flags="avx512f ibrs", attrs="24.1")
BAD = COLLECT_ENV.format(torch="2.7.0", driver="535.10", flags="", attrs="25.1")


def differences(a, b):
    found = compare(read_environment(a.encode()), read_environment(b.encode()))
    return [(d.area, d.name, d.a, d.b) for d in found.differences]


@pytest.fixture
def crashsite(tmp_path):
    def run(*arguments, stdin=None, **variables):
        command, env = [sys.executable, "-Pm", "crashsite", *arguments], os.environ | variables
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, cwd=tmp_path, env=env
        )

    return run


@pytest.fixture
def other(tmp_path):
    """An environment without crashsite, which holds a compiled package and a pure one."""
    venv.create(tmp_path / "other", symlinks=True)
    (site,) = tmp_path.glob("other/lib/*/site-packages")
    for name, tag in (("Fast_Geo-1.0", "cp311-abi3-linux_x86_64"), ("plain-2.0", "py3-none-any")):
        (site / f"{name}.dist-info").mkdir()
        (site / f"{name}.dist-info/WHEEL").write_text(f"Tag: {tag}\n")
    return str(tmp_path / "other")


def test_env_records_the_active_environment_and_not_its_own(crashsite, other, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder was imported')")
    for done in (
        crashsite("env", "--json", VIRTUAL_ENV=other, API_TOKEN="hunter22", OMP_NUM_THREADS="3"),
        crashsite("env", VIRTUAL_ENV="", PATH=f"{other}/bin", OMP_NUM_THREADS="3"),
        crashsite("env", "--python", f"{other}/bin/python", OMP_NUM_THREADS="3"),
    ):
        found = json.loads(done.stdout)["environment"]
        assert found["packages"] == {"fast-geo": "1.0", "plain": "2.0"}
        assert found["native_packages"] == ["fast-geo"]
        assert found["variables"]["OMP_NUM_THREADS"] == "3"
        assert "hunter22" not in done.stdout


@pytest.mark.parametrize("python", ["/no/such/python", "false", "/proc"])
def test_env_of_what_is_no_python(crashsite, python):
    done = crashsite("env", "--python", python)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert python in done.stderr


def test_a_record_against_pip_freeze(crashsite, other, tmp_path):
    record = crashsite("env", "--python", other).stdout
    (tmp_path / "a.json").write_text(json.dumps(json.loads(record), indent=1), encoding="utf-16")
    freeze = "plain==2.1\nfast.geo @ https://me:hunter2@host/geo.whl\n"
    out = crashsite("diff", "a.json", "-", stdin=freeze).stdout
    assert out.split("\n\n")[1:3] == [
        "Packages with compiled code\n  fast-geo  1.0 -> https://<redacted>@host/geo.whl",
        "Other packages\n  plain  2.0 -> 2.1",
    ]
    assert "Only A records: python" in out


def test_a_run_matches_the_record_of_its_python(crashsite, other, tmp_path):
    (tmp_path / "a.json").write_text(crashsite("env", "--python", other, CI="1").stdout)
    command = [f"{other}/bin/python", "-c", "import os; os.abort()"]
    (tmp_path / "job.log").write_text(
        crashsite("run", "--out", "out", "--", *command, CI="1").stderr
    )
    for output in ("out", "job.log"):
        found = json.loads(crashsite("diff", "a.json", output, "--json").stdout)
        assert (found["differences"], found["notes"]) == ([], ["Only A records: build."])


def test_what_bears_on_a_crash_comes_first():
    assert differences(GOOD, BAD) == [
        ("native package", "torch", "2.6.0", "2.7.0"),
        ("cpu", "avx512f", "yes", "no"),
        ("gpu", "gpu driver", "550.54", "535.10"),
        ("package", "attrs", "24.1", "25.1"),
        ("other", "ibrs", "yes", "no"),
    ]


def test_a_paste_is_the_same_as_its_source():
    pasted = "```\n" + "".join(f"> {line}\r\n" for line in GOOD.splitlines()) + "```"
    assert read_environment(pasted.encode()) == read_environment(GOOD.encode())


def test_collect_env_is_not_taken_for_a_whole_list_of_packages():
    freeze = "torch==2.6.0\nattrs==24.1\nrequests==2.32.0\n"
    assert differences(GOOD, freeze) == []


def test_cpuinfo_against_collect_env():
    cpuinfo = "processor\t: 0\nmodel name\t: Xeon\nflags\t\t: fpu sse2\nvmx flags\t: ept\n"
    assert differences(BAD, cpuinfo) == [("cpu", "avx2", "yes", "no")]


def test_conda_list():
    listing = (
        "# Name  Version  Build  Channel\npython  3.13.1  h9e_0_cp313\nlibblas  3.9.0  {}  x\n"
    )
    assert differences(listing.format("h59b9bed_openblas"), listing.format("hfdb39a5_mkl")) == [
        ("native package", "libblas build", "h59b9bed_openblas", "hfdb39a5_mkl")
    ]


def test_conda_libraries_are_not_missing_from_pip_freeze():
    conda = (
        "libzlib  1.3.1  hb9d3cd8_2  x\nnumpy  2.1.0  py313h4bf6692_0  x\nsix  1.17  pyhd8_0  x\n"
    )
    assert differences(conda, "numpy==2.1.0\n") == [("package", "six", "1.17", None)]


def test_cmake_caches(crashsite, tmp_path):
    for name, flag in (("a", "-mavx2"), ("b", "-march=native")):
        (tmp_path / name).write_text(
            f"//Where\nCMAKE_INSTALL_PREFIX:PATH=/{name}\nCMAKE_HOME_DIRECTORY:INTERNAL=/{name}\n"
            f"CMAKE_CXX_FLAGS:STRING=-O3 -fPIC -Wall -Wextra -fno-math-errno {flag}\n"
        )
    assert crashsite("diff", "a", "b").stdout.split("\n\n")[1:] == [
        "Compilers and flags\n  CMAKE_CXX_FLAGS  only A has -mavx2; only B has -march=native",
        "Less likely to matter\n  CMAKE_INSTALL_PREFIX  /a -> /b\n",
    ]


def test_text_without_an_environment(crashsite, tmp_path):
    (tmp_path / "a").write_text("nothing to see\n")
    done = crashsite("diff", "a", "a")
    assert done.returncode == 2
    assert done.stderr.startswith("crashsite: a: found no environment")


def test_a_conda_package_that_changed_only_its_build():
    a, b = (f"pytorch  2.3.0  py3.11_{build}_0  pytorch" for build in ("cuda12.1_cudnn8.9", "cpu"))
    (change,) = compare(read_environment(a.encode()), read_environment(b.encode())).differences
    assert (change.area, change.b) == ("native package", "py3.11_cpu_0")
