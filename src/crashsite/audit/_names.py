"""What the name of a function or a file says about the CPU that it is meant for."""

import re

from crashsite.binaries import parse_cpu

# A word in a name, and the feature that it stands for. The first match at a position wins.
_FEATURES = {
    r"avx[-_]?vnni": "avx_vnni",
    r"avx[-_]?(512|10|3)(_?(f|bw|dq|vl|vnni|bf16|fp16|vbmi2?|spr|icl|skx|core)(?![a-z]))*"
    r"|vnni|skylake_?x?|(cooper|ice|cascade|cannon|tiger)_?lake|sapphire_?rapids|_ZGVe[NM]"
    r"|(?<![a-z])(skx|knl|amx|(zen|znver)[45])(?![a-z])": "avx512f",
    r"avx_?2|(has|broad)well|alderlake|excavator|_ZGVd[NM]"
    r"|(?<![a-z])(hsw|zen\d?|znver\d)(?![a-z])": "avx2",
    r"(?<!no)(?<!no_)avx|(sandy|ivy)_?bridge|_ZGVc[NM]": "avx",
    r"fma4|bulldozer|piledriver|steamroller|(?<![a-z])xop(?![a-z])": "fma4",
    r"(?<![a-z])fma3?(?![a-z])": "fma",
    r"sse_?4[._]?2|nehalem|westmere": "sse4_2",
    r"sse_?4([._]?1)?|penryn": "sse4_1",
    r"ssse3|core2": "ssse3",
    r"sse_?3|prescott": "pni",
    r"(?<![a-z])bmi\d?(?![a-z])": "bmi2",
    r"(?<![a-z])adx(?![a-z])": "adx",
    r"p?clmul": "pclmulqdq",
    r"aes_?ni": "aes",
    r"sha_?(ni|ext)(?![a-z])": "sha_ni",
    **{name: name for name in ("f16c", "popcnt", "rdrand", "rdseed", "vaes", "gfni")},
}
_WORD = re.compile(
    "(?i)x86(?:[-_]?64)?[-_]?v(?P<level>[234])|"
    + "|".join(f"(?P<{feature}>{word})" for word, feature in _FEATURES.items())
)
_FALLBACK = re.compile(
    r"(?i)(?<![a-z])(generic|base(line)?|def(ault)?|fallback|scalar|portable|compat|legacy|ref"
    r"|no_?avx\d*|no_?simd|sse2?|x64|aes)(?![a-z])|[\W_]"
)


def promised(name: str) -> set[str]:
    """The features that a name asks of its callers, as `sum_avx2` asks for AVX2."""
    features: set[str] = set()
    for word in _WORD.finditer(name):
        if word["level"]:
            features |= parse_cpu(f"v{word['level']}").features
        elif word.lastgroup:
            features.add(word.lastgroup)
    return features


def stem(path: str) -> str:
    """What the builds of one file for different CPUs have in common."""
    return _FALLBACK.sub("", _WORD.sub("", path.replace("glibc-hwcaps", ""))).lower()
