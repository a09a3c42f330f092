"""Wheels, folders, baselines, output, and input that is wrong."""

import os
import random
import shutil
import struct
import tempfile
import zipfile

import pytest

from crashsite.audit import search

WHEEL = "demo-1.0-cp312-cp312-manylinux_2_28_x86_64.whl"


@pytest.fixture
def leaky(build):
    return build("elf", "plain.cpp -march=haswell")


@pytest.fixture
def sound(build):
    return build("elf", "plain.cpp")


def wheel(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, bytes) else content.read_bytes())
    return path


def files_of(report):
    return sorted({finding["file"] for finding in report["findings"]})


def notes(report):
    return {note["file"]: note["reason"] for note in report["not_checked"] if note["file"]}


def refused(done, words):
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr


def test_wheel_names_what_it_could_not_check(tmp_path, audited, leaky, sound):
    arm = bytearray(sound.read_bytes())
    arm[18:20] = struct.pack("<H", 183)
    files = {"demo/a.so": leaky, "demo/b.so": sound, "demo/arm.so": bytes(arm)}
    files |= {
        "demo/mac.so": b"\xcf\xfa\xed\xfe" + bytes(99),
        "demo/MZ.txt": b"MZ is Mozambique\n" * 9,
    }
    report = audited(wheel(tmp_path / WHEEL, files))
    assert (report["schema"], report["cpu"], report["files"]) == (1, "x86-64", 2)
    assert files_of(report) == ["demo/a.so"]
    assert notes(report) == {"demo/arm.so": "Arm64 code", "demo/mac.so": "a macOS binary"}


def test_level_in_the_tag_is_the_default(tmp_path, audited, leaky):
    report = audited(wheel(tmp_path / "demo-1.0-py3-none-linux_x86_64_v3.whl", {"a.so": leaky}))
    assert (report["cpu"], report["findings"]) == ("x86-64-v3", [])


def test_each_wheel_of_a_folder_has_its_own_level(tmp_path, audited, leaky):
    wheel(tmp_path / "demo-1.0-py3-none-linux_x86_64_v3.whl", {"a.so": leaky})
    wheel(tmp_path / WHEEL, {"a.so": leaky})
    assert files_of(audited(tmp_path)) == [f"{WHEEL}/a.so"]


def test_wheels_in_a_zip_file_are_read(tmp_path, audited, leaky):
    inner = wheel(tmp_path / WHEEL, {"a.so": leaky})
    report = audited(wheel(tmp_path / "artifact.zip", {f"dist/{WHEEL}": inner}))
    assert files_of(report) == [f"dist/{WHEEL}/a.so"]


def test_what_is_passed_over_is_listed(tmp_path, audited, leaky):
    (folder := tmp_path / "dist").mkdir()
    wheel(folder / "more.zip", {"a.so": leaky})
    (folder / "lib").symlink_to(leaky.parent)
    assert {each["file"] for each in audited(folder)["not_checked"]} == {"more.zip", "lib", None}


def test_folder_with_wheels_links_and_a_pipe(tmp_path, audited, leaky):
    wheel(tmp_path / WHEEL, {"demo/a.so": leaky})
    shutil.copy(leaky, tmp_path / "libz.so.1")
    (tmp_path / "libz.so").symlink_to("libz.so.1")
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.so")
    assert files_of(audited(tmp_path)) == [f"{WHEEL}/demo/a.so", "libz.so.1"]


def test_build_that_python_chooses(tmp_path, audited, leaky, sound):
    both = wheel(tmp_path / "both.whl", {"_core_avx2.so": leaky, "_core.so": sound})
    report = audited(both)
    assert (files_of(report), list(notes(report))) == ([], ["_core_avx2.so"])
    alone = wheel(tmp_path / "alone.whl", {"_core_avx2.so": leaky})
    assert files_of(audited(alone)) == ["_core_avx2.so"]
    wrong = wheel(tmp_path / "wrong.whl", {"_core_sse4.so": leaky, "_core.so": sound})
    assert files_of(audited(wrong, "--cpu", "nehalem")) == ["_core_sse4.so"]


def test_library_of_kernels_that_another_file_chooses(tmp_path, audited, build):
    kernels = build("elf", "kernel.cpp -mavx2")
    chooser = build("elf", "dispatch.cpp -DSTYLE=1 -DFALLBACK=own_squares")
    assert files_of(audited(wheel(tmp_path / "a.whl", {"k.so": kernels}))) == ["k.so"]
    report = audited(wheel(tmp_path / "b.whl", {"k.so": kernels, "c.so": chooser}))
    assert (files_of(report), list(notes(report))) == ([], ["k.so"])


@pytest.mark.parametrize("flags", ["-shared", "-shared -s"])
def test_baseline_leaves_only_what_is_new(tmp_path, audited, build, flags):
    old = build("elf", "plain.cpp -march=haswell", flags=flags)
    new = build("elf", "plain.cpp -march=haswell -DMORE", flags=flags)
    before = wheel(tmp_path / "a.whl", {"libs/libx-0a1b2c3d.so.1.2": old, "m.cp311-win.so": old})
    after = wheel(tmp_path / "b.whl", {"libs/libx-99ffee11.so.1.3": new, "m.cp312-win.so": old})
    report = audited(after, "--baseline", before)
    assert [finding["function"] for finding in report["findings"]] == ["halved"]
    assert report["in_baseline"] == 4
    assert audited(old, "--baseline", new)["findings"] == []


def test_search_that_is_cut_short_says_so(monkeypatch, audited, leaky):
    monkeypatch.setattr(search, "_BUDGET", 0)
    assert "stopped at its limit" in notes(audited(leaky))[leaky.name]


def test_text(tmp_path, cli, leaky, sound):
    done = cli(wheel(tmp_path / WHEEL, {"\x1b[2Ja.so": leaky}), "--cpu", "Nehalem")
    assert done.exit_code == 1
    assert done.stdout.startswith("2 functions need more than nehalem has")
    for words in ("\\x1b[2Ja.so", "own_squares  0x", "needs fma", "(total > own_squares)"):
        assert words in done.stdout
    done = cli(sound)
    assert done.exit_code == 0
    assert "no proof" in done.stdout and "generated" in done.stdout and "clean" not in done.stdout
    assert cli(wheel(tmp_path / "pure.whl", {"a.py": b"1"})).stdout.startswith(
        "Nothing was checked"
    )


def test_cpuinfo_on_standard_input(cli, leaky):
    assert cli(leaky, "--cpu", "-", input="flags : fpu sse sse2 avx avx2 fma\n").exit_code == 0
    assert cli(leaky, "--cpu", "-", input="flags : fpu sse sse2 avx\n").exit_code == 1


def test_names_in_an_archive_stay_off_the_disk(tmp_path, monkeypatch, audited, leaky):
    scratch = tmp_path / "deep" / "scratch"
    scratch.mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    names = ["../../out.so", str(tmp_path / "absolute.so")]
    path = wheel(tmp_path / WHEEL, dict.fromkeys(names, leaky))
    assert files_of(audited(path)) == names
    assert set(tmp_path.rglob("*")) == {path, scratch, scratch.parent}


def test_archives_past_the_limits(tmp_path, cli):
    path = wheel(tmp_path / WHEEL, {"a.so": b"\x7fELF" + bytes(70 << 20)})
    refused(cli(path), "200 times its size")
    data = bytearray(wheel(path, {"a.so": b"\x7fELF"}).read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 3 << 30)
    path.write_bytes(data)
    refused(cli(path), "the limit is 2 GB")


def test_wrong_input(tmp_path, cli, leaky):
    refused(cli(tmp_path / "absent"), "does not exist")
    refused(cli(leaky, "--cpu", "hasswell"), "Did you mean haswell?")
    for name, content in (("a.txt", b"hello"), ("empty.so", b"")):
        (tmp_path / name).write_bytes(content)
        refused(cli(tmp_path / name), "is not a wheel")
    path = wheel(tmp_path / WHEEL, {"a.so": leaky})
    path.write_bytes(path.read_bytes()[:-30])
    refused(cli(path), "Cannot unpack")
    refused(cli(wheel(path, {"a.so": leaky.read_bytes()[:5000]})), "'a.so' in")


@pytest.mark.parametrize("kind", ["elf", "pe"])
def test_truncated_files(tmp_path, cli, build, kind):
    data = build(kind, "plain.cpp -march=haswell").read_bytes()
    path = tmp_path / "cut.dll"
    for size in (4, 30, 70, 300, 2000, len(data) // 2, len(data) - 100):
        path.write_bytes(data[:size])
        refused(cli(path), "truncated or malformed")


@pytest.mark.parametrize("kind", ["elf", "pe"])
def test_damaged_files_never_end_in_a_traceback(tmp_path, cli, build, kind):
    data = build(kind, "plain.cpp -march=haswell", flags="-shared -s").read_bytes()
    rng, statuses = random.Random(1), set()
    used = [at for at, byte in enumerate(data) if byte]
    for number in range(int(os.environ.get("DAMAGED_FILES", 120))):
        damaged = bytearray(data)
        for at in rng.sample(used, 12):
            damaged[min(at + rng.randrange(8), len(data) - 1)] = rng.choice([0, 0x7F, 0xFF, 1])
        path = tmp_path / f"{number}.dll"
        path.write_bytes(damaged)
        statuses.add(cli(path).exit_code)
    assert {1, 2} <= statuses <= {0, 1, 2}


def test_a_gate_on_a_folder_without_a_build_does_not_pass(tmp_path, cli):
    (tmp_path / "a-1.0.tar.gz").write_bytes(b"source")
    assert cli(tmp_path).exit_code == 2
