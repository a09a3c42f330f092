"""What an instruction needs, as far as its text shows."""

import re

from crashsite.model import Instruction

_NEEDS = (
    (r"\bzmm\d|\{%?k[1-7]\}|\bk(?:mov|and|x?n?or|not)\w* ", ("avx512f",)),
    (r"\b[xy]mm(?:1[6-9]|2\d|3[01])\b", ("avx512f", "avx512vl")),
    (r"^vfn?m(?:add|sub)", ("fma",)),
    (r"^vp(?!test|ermil|erm2f)\w+ .*\bymm\d|^vpbroadcast|^v(?:insert|extract)i128", ("avx2",)),
    (r"^v(?!err|erw)\w+ .*\b[xy]mm\d|^vzero", ("avx",)),
    (r"^(?:s[ah][lr]x|mulx|rorx|pdep|pext|bzhi)[lq]? ", ("bmi2",)),
    (r"^(?:andn|bextr|bls(?:r|i|msk))[lq]? ", ("bmi1",)),
    (r"^popcnt", ("popcnt",)),
)


def instruction(text: str) -> Instruction:
    text = " ".join(re.split(r"\s[#;]\s", text)[0].split())
    needs = next((features for pattern, features in _NEEDS if re.search(pattern, text)), ())
    return Instruction(text, list(needs))
