"""Each kind of leak is found, and its properly dispatched twin is not."""

import re
import subprocess
from pathlib import Path

import pytest

both = pytest.mark.parametrize("kind", ["elf", "pe"])
AVX512 = "kernel.cpp -march=skylake-avx512 -mprefer-vector-width=512"


def found(report):
    return {finding["function"]: finding["rule"] for finding in report["findings"]}


def dispatcher(style, fallback):
    return f"dispatch.cpp -DSTYLE={style} -DFALLBACK={fallback}"


@both
@pytest.mark.parametrize("style", [1, 2, 3, 4, 5, 6, 7])
@pytest.mark.parametrize("cpu", ["x86-64", "haswell"])
def test_dispatched_kernels_are_not_findings(build, audited, kind, style, cpu):
    library = build(kind, AVX512, dispatcher(style, "own_squares"))
    assert found(audited(library, "--cpu", cpu)) == {}


@both
@pytest.mark.parametrize("style", [1, 2, 3, 4])
@pytest.mark.parametrize("flags", ["-shared", "-shared -s"])
def test_inline_function_from_the_avx512_object(build, audited, kind, style, flags):
    library = build(kind, AVX512, dispatcher(style, "squares"), flags=flags)
    [finding] = audited(library, "--cpu", "haswell")["findings"]
    assert finding["function"] == (None if kind == "pe" and "-s" in flags.split() else "squares")
    assert finding["requires"][0].startswith("avx512")
    assert "inline function" in finding["reason"]


@both
@pytest.mark.parametrize("extra", ["", "-O0", "-fvisibility=hidden", "-DFAST=fast_avx2"])
def test_link_order_decides_an_avx2_inline_leak(build, audited, kind, extra):
    units = [f"kernel.cpp -mavx2 {extra}", f"{dispatcher(1, 'squares')} {extra}"]
    assert list(found(audited(build(kind, *units)))) == ["squares"]
    assert found(audited(build(kind, *units), "--cpu", "haswell")) == {}
    assert found(audited(build(kind, *reversed(units)))) == {}


@both
@pytest.mark.parametrize("extra", ["", "-O0"])
def test_static_initialiser(build, audited, kind, extra):
    library = build(kind, f"{AVX512} -DINITIALISER {extra}", dispatcher(1, "own_squares"))
    assert found(audited(library)) == {"Table::Table": "load"}


@pytest.mark.parametrize(
    "flags", ["-shared -Wl,-z,pack-relative-relocs", "-shared -Wl,-z,now,-z,ibtplt"]
)
def test_static_initialiser_with_other_linker_layouts(build, audited, flags):
    library = build("elf", f"{AVX512} -DINITIALISER", dispatcher(1, "own_squares"), flags=flags)
    assert found(audited(library)) == {"Table::Table": "load"}


@both
def test_whole_library_built_for_the_build_machine(build, audited, kind):
    library = build(kind, "plain.cpp -march=haswell")
    assert found(audited(library)) == {"own_squares": "export", "total": "export"}
    assert found(audited(library, "--cpu", "x86-64-v3")) == {}


def test_windows_promises_sse3(build, audited):
    assert audited(build("elf", "plain.cpp -DSSE3"))["findings"][0]["requires"] == ["pni"]
    assert found(audited(build("pe", "plain.cpp -DSSE3"))) == {}
    assert found(audited(build("pe", "plain.cpp -DSSE3"), "--cpu", "x86-64")) == {"twice": "export"}


def test_large_library_with_checks_that_is_avx_throughout(build, audited):
    units = ["plain.cpp -DMANY -mavx", "clones.cpp -Dtotal=other -mavx"]
    assert "scaled<99>" in found(audited(build("elf", *units)))
    kernels = build(
        "elf",
        "plain.cpp -DMANY -mavx",
        "plain.cpp -DMANY -Dscaled=old -Dtotal=t",
        "clones.cpp -Dtotal=other",
    )
    assert found(audited(kernels)) == {}


@pytest.mark.parametrize("flags", ["-pie", "-no-pie"])
def test_executable(build, audited, flags):
    program = build("elf", "plain.cpp -march=haswell -DPROGRAM", flags=flags)
    assert found(audited(program))["own_squares"] == "load"


@pytest.mark.parametrize("flags", ["-shared", "-shared -s"])
def test_python_method_that_forgets_the_check(build, audited, flags):
    hidden = "-fvisibility=hidden"
    good = build(
        "elf", f"{AVX512} {hidden}", f"module.cpp -DFALLBACK=own_squares {hidden}", flags=flags
    )
    assert found(audited(good)) == {}
    bad = build("elf", f"{AVX512} {hidden}", f"module.cpp -DFALLBACK=squares {hidden}", flags=flags)
    [finding] = audited(bad)["findings"]
    assert "Python's call of careless()" in finding["reason"]


@both
@pytest.mark.parametrize("flags", ["-shared", "-shared -s"])
def test_stray_evex_behind_an_avx2_check(build, audited, kind, flags):
    library = build(kind, 'stray.cpp -DREGISTER="ymm21"', flags=flags)
    [finding] = audited(library, "--cpu", "haswell")["findings"]
    assert finding["rule"] == "stray-evex"
    assert finding["instruction"].startswith("vmovups ymm21")
    assert finding["requires"] == ["avx512f", "avx512vl"]
    assert found(audited(library, "--cpu", "x86-64-v4")) == {}
    assert found(audited(library, "--cpu", "nehalem")) == {}
    assert audited(library)["findings"][0]["start"] == finding["start"]
    assert found(audited(build(kind, 'stray.cpp -DREGISTER="ymm1"'), "--cpu", "haswell")) == {}


@pytest.mark.parametrize(("cpu", "leaks"), [("x86-64", False), ("haswell", True)])
def test_rust(tmp_path, audited, cpu, leaks):
    source, library = Path(__file__).parent / "sources" / "detected.rs", tmp_path / "a.so"
    options = ["-O", "--crate-type=cdylib", f"-Ctarget-cpu={cpu}"]
    subprocess.run(["rustc", *options, source, "-o", library], check=True)
    assert bool(found(audited(library))) == leaks


@both
def test_avx2_choice_that_calls_an_avx512_inline_function(build, audited, kind):
    newest, older = f"{AVX512} -DOWN_LOOP", "kernel.cpp -mavx2 -DOWN_LOOP -DFAST=middle"
    chooser = dispatcher(8, "own_squares")
    [finding] = audited(build(kind, newest, older, chooser), "--cpu", "haswell")["findings"]
    assert finding["function"] == "squares"
    assert found(audited(build(kind, older, newest, chooser), "--cpu", "haswell")) == {}


def test_target_clones_are_not_findings(build, audited):
    assert found(audited(build("elf", "clones.cpp"))) == {}


@both
def test_range_is_relative_to_the_image_base(build, audited, kind):
    library = build(kind, AVX512, dispatcher(1, "squares"))
    [finding] = audited(library)["findings"]
    listing = subprocess.check_output(["objdump", "-dpC", library], text=True)
    base = int(match[1], 16) if (match := re.search(r"ImageBase\s+(\w+)", listing)) else 0
    start, code = re.search(r"(?ms)^(\w+) <squares\([^@\n]*>:(.*?)\n\n", listing).groups()
    addresses = [int(address, 16) - base for address in re.findall(r"(?m)^ *(\w+):", code)]
    assert finding["start"] == int(start, 16) - base
    assert finding["address"] in addresses
    assert finding["address"] < finding["end"] <= addresses[-1] + 15
