"""The parts of a draft or a summary that tell of one crash."""

import re
from collections.abc import Sequence

from crashsite.diagnose import Knowledge, gist, is_python_noise
from crashsite.model import Crash, Environment
from crashsite.render._environment import environment_rows
from crashsite.render._safe import requoted
from crashsite.render._stacks import native_line, python_line, telling, without_repeats
from crashsite.render.markdown._pen import Pen, bullets, folded, joined

_FRAMES, _MESSAGE_LINES, _THREADS = 8, 8, 4
_NAMES = {
    "arithmetic": "Arithmetic fault",
    "cpp-exception": "Uncaught C++ exception",
    "fatal-python-error": "Fatal Python error",
    "gpu-fault": "GPU fault",
    "exception": "Hidden exception",
}
"""As people search for them, where that is not the kind itself."""
_SEARCHED_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGKILL")
_COMMAND = re.compile(
    r"(.*?): ([A-Z_]+=\S+ .*|(?:python|crashsite|valgrind|ulimit|dmesg|pip|df|COMMAND)\b.*)"
)


def title(crash: Crash) -> list[tuple[str, str]]:
    """Our words and the crash's names, in pairs."""
    name = _NAMES.get(crash.kind, crash.kind.replace("-", " ").capitalize())
    needs = crash.instruction.requires if crash.instruction else []
    wide = crash.kind == "illegal-instruction" and any(x.startswith("avx512") for x in needs)
    if how := "AVX-512" if wide else crash.signal in _SEARCHED_SIGNALS and crash.signal:
        name += f" ({how})"
    place = (crash.native_key or crash.python_key or "").partition(": ")[2].partition(" < ")[0]
    module, function = (
        place.split("!", 1) if re.match(r"[^:!]+(?<!operator)!", place) else ("", place)
    )
    test = (crash.test or "").partition("[")[0].rpartition("::")[2]
    parts = {"in": function or crash.native_module or "", "of": module}
    parts["during"] = "" if function.endswith(f":{test}") else test
    parts["with"] = "" if place else gist(crash.message)
    named = [(name, ""), *((word, text[:70]) for word, text in parts.items() if text)]
    return named + [("at interpreter exit", "")] * (crash.phase == "exit")


def heading(pen: Pen, crash: Crash) -> str:
    return " ".join(f"{words} {pen.code(name)}".strip() for words, name in title(crash))


def opening(pen: Pen, crash: Crash) -> str:
    """Why it died, where, and what it said."""
    phase = f" ({crash.phase})" * bool(crash.phase)
    code = crash.exit_code
    how = crash.signal or (code and (f"0x{code:08X}" if code > 255 else f"exit status {code}"))
    instruction = ""
    if crash.instruction and crash.kind == "illegal-instruction":
        needs = pen.code(", ".join(crash.instruction.requires))
        instruction = pen.code(crash.instruction.text) + f", which needs {needs}" * bool(needs)
    facts = {
        "Known issue": pen.link(pen.code(crash.known_issue), crash.known_issue),
        "Test": crash.test and pen.code(crash.test) + phase,
        "Kind": f"{crash.kind}{', ' if how else ''}{pen.prose(how or '')}",
        "Process": {"child": "a child of the test", "worker": "a worker"}.get(crash.role or ""),
        "Instruction": instruction,
        "Signature": f"{pen.code(crash.signature)} ({crash.strength})",
        "Group": pen.code(crash.group),
    }
    lines = (crash.message or "").splitlines()
    return joined(
        f"**Cause:** {pen.prose(crash.cause)}",
        bullets(f"**{label}:** {text}" for label, text in facts.items() if text),
        pen.block(lines[:_MESSAGE_LINES]),
        folded("The rest of the message", pen.block(lines[_MESSAGE_LINES:])),
    )


def frames(pen: Pen, crash: Crash, knowledge: Knowledge) -> str:
    """Those that matter."""
    python = [frame for frame in crash.python_stack if not is_python_noise(frame, knowledge)]
    stacks = {
        "Native": without_repeats(map(native_line, telling(crash.native_stack, knowledge))),
        "Python": without_repeats(map(python_line, python)),
    }
    return joined(
        *(
            joined(f"{name}, innermost first:", pen.block(lines[:_FRAMES]))
            for name, lines in stacks.items()
            if lines
        )
    )


def whole_stacks(pen: Pen, crash: Crash) -> str:
    stacks = [("Whole native stack", [*map(native_line, crash.native_stack)])]
    stacks.append(("Whole Python stack", [*map(python_line, crash.python_stack)]))
    for thread in crash.other_threads[: min(_THREADS, pen.rows // 20)]:
        lines = [*map(native_line, thread.native_stack), *map(python_line, thread.python_stack)]
        stacks.append(("Another thread", lines))
    return joined(
        *(
            folded(f"{name} ({len(lines)} frames)", pen.block(without_repeats(lines)))
            for name, lines in stacks
        ),
        folded("Last output", pen.block((crash.output or "").splitlines()[-pen.rows :])),
    )


def advice(pen: Pen, lines: Sequence[str]) -> str:
    def item(line: str) -> str:
        if match := _COMMAND.fullmatch(line.replace("\n", " ")):
            fits = len(command := requoted(match[2])) <= 5 * pen.width
            return f"{pen.prose(match[1])}: {pen.code(command, 5)}" * fits
        return pen.prose(line)

    return bullets(map(item, pen.few(lines, 10)))


def environment(pen: Pen, found: Environment | None) -> str:
    if found is None:
        return ""
    rows = [(name, pen.code(text, 2)) for name, text in environment_rows(found).items()]
    packages = [f"{name}=={version}" for name, version in found.packages.items()]
    wide = pen._replace(rows=pen.rows * 3)
    return joined(
        pen.table(("Item", "Value"), rows),
        folded(f"Packages ({len(packages)})", wide.block(packages)),
        folded("Build", pen.block([f"{name}: {text}" for name, text in found.build.items()])),
    )
