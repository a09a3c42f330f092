"""x86-64 CPU models and their features, spelled as in /proc/cpuinfo."""

import difflib
import functools
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from crashsite.binaries.x86_features import all_features
from crashsite.errors import UserError


class Cpu(NamedTuple):
    name: str
    features: frozenset[str]
    """What it has beyond SSE2, of the features that an instruction can need."""
    qemu: str | None
    """The value for QEMU's -cpu; None if it has AVX-512, which QEMU cannot emulate."""


# Name and aliases | the model that it extends | what it adds | QEMU's model, if it has that one.
_MODELS = """
x86-64 x86-64-v1 v1 baseline amd64 k8 | | |
x86-64-windows | x86-64 | cx16 lahf_lm pni |
x86-64-v2 v2 | x86-64 | cx16 lahf_lm pni popcnt sse4_1 sse4_2 ssse3 |
x86-64-v3 v3 | x86-64-v2 | abm avx avx2 bmi1 bmi2 f16c fma movbe xsave |
x86-64-v4 v4 | x86-64-v3 | avx512bw avx512cd avx512dq avx512f avx512vl |
core2duo core2 conroe merom | x86-64 | cx16 lahf_lm pni ssse3 | core2duo
penryn | core2duo | sse4_1 | Penryn
nehalem | x86-64-v2 | | Nehalem
westmere | nehalem | aes pclmulqdq | Westmere
silvermont | westmere | movbe rdrand rdtscp |
goldmont denverton | silvermont | clflushopt rdseed sha_ni xsave | Denverton
tremont snowridge | goldmont | clwb gfni movdir64b movdiri | Snowridge
sandybridge | westmere | avx rdtscp xsave | SandyBridge
ivybridge | sandybridge | f16c rdrand | IvyBridge
haswell | ivybridge | abm avx2 bmi1 bmi2 fma movbe | Haswell
broadwell | haswell | adx rdseed | Broadwell
skylake skylake-client kabylake coffeelake cometlake | broadwell | clflushopt |
alderlake raptorlake meteorlake | skylake | avx_vnni clwb gfni movdir64b movdiri pku rdpid \
    serialize sha_ni vaes vpclmulqdq waitpkg |
skylake-avx512 skylake-server skylake-x | skylake | avx512bw avx512cd avx512dq avx512f avx512vl \
    clwb pku |
cascadelake cascadelake-server | skylake-avx512 | avx512_vnni |
icelake icelake-server tigerlake | cascadelake | avx512_bitalg avx512_vbmi2 avx512_vpopcntdq \
    avx512ifma avx512vbmi gfni rdpid sha_ni vaes vpclmulqdq |
sapphirerapids emeraldrapids | icelake | amx_bf16 amx_int8 amx_tile avx512_bf16 avx512_fp16 \
    avx_vnni movdir64b movdiri serialize waitpkg |
k10 phenom barcelona | x86-64 | 3dnow abm cx16 lahf_lm pni popcnt rdtscp sse4a |
bulldozer bdver1 | sandybridge | abm fma4 sse4a xop |
piledriver bdver2 | bulldozer | bmi1 f16c fma tbm |
zen zen1 znver1 epyc | skylake | sha_ni sse4a | EPYC
zen2 znver2 epyc-rome | zen | clwb rdpid | EPYC-Rome
zen3 znver3 epyc-milan | zen2 | pku vaes vpclmulqdq |
zen4 znver4 epyc-genoa | icelake | avx512_bf16 sse4a |
zen5 znver5 epyc-turin | zen4 | avx512_vp2intersect avx_vnni movdir64b movdiri |
"""
_SPELLINGS = {"sse3": "pni", "pclmuldq": "pclmulqdq", "lzcnt": "abm", "sha": "sha_ni"}
_QEMU_SPELLINGS = {"sse4_1": "sse4.1", "sse4_2": "sse4.2"}
_LARGEST_CPUINFO = 16 << 20


def _key(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())


def _cpu(name: str, features: frozenset[str], qemu: str = "") -> Cpu:
    if "avx512f" in features:
        return Cpu(name, features, None)
    if not qemu:  # qemu64 has these three, which the first x86-64 CPUs lacked.
        flags = [f"-{flag}" for flag in ("cx16", "lahf_lm", "pni") if flag not in features]
        flags += [f"+{_QEMU_SPELLINGS.get(flag, flag)}" for flag in sorted(features)]
        qemu = ",".join(["qemu64", *flags]).replace("_", "-")
    return Cpu(name, features, qemu)


@functools.cache
def _models() -> dict[str, Cpu]:
    models: dict[str, Cpu] = {}
    for line in _MODELS.strip().splitlines():
        names, parent, added, qemu = (cell.split() for cell in line.split("|"))
        features = frozenset(added).union(*(models[_key(name)].features for name in parent))
        models |= dict.fromkeys(map(_key, names), _cpu(names[0], features, *qemu))
    return models


def parse_cpu(value: str) -> Cpu:
    """The CPU that a --cpu value means.

    That is a model, an x86-64 level, `native`, the text of /proc/cpuinfo, a file that holds that
    text, or `-` for standard input.
    """
    models = _models()
    if model := models.get(_key(value)):
        return model
    if _key(value) in ("native", "host"):
        if not os.path.exists("/proc/cpuinfo"):
            raise UserError("--cpu native needs Linux. Name a model, such as --cpu haswell.")
        return _from_cpuinfo(_read("/proc/cpuinfo"), "this machine's /proc/cpuinfo")
    if value == "-" or os.path.exists(value):
        return _from_cpuinfo(_read(value), value)
    if len(value.split()) > 4:
        return _from_cpuinfo(value, "the --cpu text")
    names = list(dict.fromkeys(model.name for model in models.values()))
    close = difflib.get_close_matches(_key(value), models, 1)
    hint = f"Did you mean {models[close[0]].name}?" if close else f"Models: {', '.join(names)}."
    raise UserError(f"--cpu {value!r} is neither a known model nor a cpuinfo file. {hint}")


def _read(path: str) -> str:
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            data = file.read(_LARGEST_CPUINFO)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # The words that matter are ASCII, which without its zero bytes reads alike in every encoding.
    return data.replace(b"\0", b"").decode("ascii", errors="replace")


def _from_cpuinfo(text: str, source: str) -> Cpu:
    text = "\n".join(text.splitlines())
    # A pasted list may be wrapped: it runs up to the next "key:" line.
    lists = re.findall(r"(?im)(?<![a-z] )flags\W*?:(.*(?:\n+[^:\n]+$)*)", text)
    words = [set(re.findall(r"\w+", found.lower().replace(".", "_"))) for found in lists or [text]]
    if not (processors := [flags for flags in words if "sse2" in flags]):
        raise UserError(f"No x86-64 'flags' line in {source}. Give the whole of /proc/cpuinfo.")
    shared = {_SPELLINGS.get(flag, flag) for flag in set.intersection(*processors)}
    name = re.search(r"(?i)model name\W*:\s*([ -~]+)", text)
    return _cpu(name[1].strip() if name else "the given CPU", frozenset(shared & all_features()))
