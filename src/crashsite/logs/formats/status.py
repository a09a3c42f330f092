"""Exit statuses, as shells, launchers and CI services report them."""

import re

from crashsite.logs._lines import Line, Window
from crashsite.logs._progress import place_of
from crashsite.logs._quoted import is_quoted
from crashsite.logs._sighting import Sighting, Teller
from crashsite.logs._signals import (
    CODE,
    DESCRIPTION,
    SIGNAL,
    from_signal,
    from_status,
    signal_named,
)

_NAME = rf"(?P<signal>{DESCRIPTION})(?:: \d+)?"
_CORE = r" *\((?:core dumped|[^()]*(?:dump|core)[^()]*)\)"
_COMMAND = r"(?: +(?P<command>.*))?$"
_CODE = rf"(?P<code>{CODE})"
_SHELL = (
    rf"(?<!\S)(?:\S{{1,300}}: (?:line )?\d+: +|\[\d+\][+-]? +(?:[+-] )?)(?:\d+ +)?"
    rf"{_NAME}{_COMMAND}",
    rf"zsh: {_NAME}{_COMMAND}",
    rf"{_NAME}{_CORE}(?: {{1,20}}(?P<command>\S*(?:[/.]|py)\S*.*))?$",
    rf"(?=[A-Z])(?P<bare>){_NAME}(?: {{2,}}(?P<command>[^\s\[].*))?$",
)
_FINAL = (
    rf"(?:Error: )?Process completed with exit code {_CODE}",
    rf"(?:Bash|Cmd\.exe|PowerShell|Script) (?:exited|failed) with (?:exit )?code:? '?{_CODE}",
    rf"ERROR: (?:Job failed: .*exit (?:code|status)|script returned exit code) {_CODE}",
    rf"Exited with code exit status {_CODE}",
    rf"The command .* exited with (?:status )?{_CODE}",
    rf"(?<!\S)\S{{1,300}}: exit {_CODE} \([\d.]+ seconds\)",  # tox
)
_ENDED = r"(?i:exit|fail|died|dead|finish|complete|return|terminat|crash|error|ended|kill|abort)"
_MAKE = (rf"g?make(?:\[\d+\])?: \*\*\* \[.*\] (?:Error {_CODE}|{_NAME})",)
_SIGNALLED = (
    r"(?i:(?:killed|terminated|interrupted|crashed|died|exited|exiting|failed|aborted|stopped)"
    r"(?: \w+)? (?:by|with|on|due to|from)|received|caught|got|uncaught target|fatal)"
    rf"(?:(?i: (?:fatal |the )?signal(?::| number)? )|(?: <Signals\.| )(?=SIG))"
    rf"(?P<signal>{SIGNAL})",
    r"(?:Signal:?|code=(?:dumped|killed),|EXIT STRING: .*\(signal|\(signal:) (?:status=)?"
    r"(?P<signal>\d+)(?: \((?:SIG\w+\) received|[A-Z]{3,4}\))|/|\)|, SIG)",
)
_LAUNCHED = (
    rf"srun: error: \S+ tasks? [\d,-]+: {_NAME}$",
    rf"FAIL: @*\S*//\S+ (?:\(shard .*?\) )?\({_NAME}\) \(see ",  # Bazel
    r"Test +#\d+: .*(?:\*\*\*Exception: (?=[A-Z])|Subprocess (?=aborted))(?P<signal>[A-Za-z]+)",
    rf"(?<=: )signal: {_NAME}(?: \(core dumped\))?$",  # Go's word for a child's death
    r"(?<=^\[)signal (?P<signal>SIG[A-Z]+): .* pc=0x",  # and for its own
    rf"!!! uWSGI process \d+ got {_NAME} !!!",
    rf"\*\*\* Break \*\*\* (?P<signal>segmentation violation|{DESCRIPTION})",  # ROOT
)
_EXITED = (
    rf"(?:{_ENDED}.{{0,300}}?|^|\()(?i:\b(?:exit[ _]?(?:code|status|value)|return[ _]?code)"
    rf"|(?<=exited) with(?: status| code)?|(?<=failed) with code)(?: of| was| is)?(?! = )"
    rf"[\s:=('\"]*{_CODE}",
)
_TABLE = (
    (Teller.SHELL, ("fault", "abort", "bus e", "instruction", "point e", "trap", "killed"), _SHELL),
    (Teller.WRAPPER, ("exit",), _FINAL),
    (Teller.WRAPPER, ("make",), _MAKE),
    (Teller.WRAPPER, ("srun", "(see ", "***", "signal", "!!!"), _LAUNCHED),
    (Teller.WRAPPER, ("sig", "code="), _SIGNALLED),
    (Teller.WRAPPER, ("exit", "code"), _EXITED),
    (Teller.WRAPPER, ("-107374", "322122"), (r"^(?P<code>-?\d{10})$",)),
)
"""Patterns are tried, and so compiled, only for a line that holds one of their hints."""
_OWN_NAMES = {
    **dict.fromkeys(("SegFault", "segmentation violation"), "SIGSEGV"),
    "Illegal": "SIGILL",
    "Numerical": "SIGFPE",
}
"""CTest's and ROOT's."""
_PROGRESS = r"(?:PASSED|FAILED|SKIPPED|XFAIL|\d+%\])?"
"""What a shell's first word can be glued to."""
_HELPERS = r"(?:\(core dumped\) +)?(?:\S*/)?(?:Xvfb|sleep|tail|watch|nohup|\w*-server|ssh-agent)\b"
_SERVICE = r"[\w.-]+[-_]\d+ exited with code 137"
"""docker compose kills the services that are left when the tests have ended."""


def read(window: Window, line: Line) -> Sighting | None:
    text = line.text.lower()
    for teller, hints, patterns in _TABLE:
        for pattern in patterns if any(hint in text for hint in hints) else ():
            if match := re.search(pattern, line.text):
                if sighting := _sighting(window, line, match, teller):
                    sighting.final = patterns is _FINAL
                    return sighting
                if "bare" not in match.groupdict():
                    return None
    return None


def _sighting(window: Window, line: Line, match: re.Match[str], teller: Teller) -> Sighting | None:
    parts, lead = match.groupdict(), line.text[: match.start()]
    lead += "".join(re.findall(f"^{_PROGRESS}", match[0]))
    if parts.get("code"):
        evidence = from_status(parts["code"])
    else:
        name = parts.get("signal") or ""
        evidence = from_signal(_OWN_NAMES.get(name) or signal_named(name))
    if not (evidence.signal or evidence.exit_code) or re.match(_SERVICE, line.text):
        return None
    if evidence.signal == "SIGKILL" and re.match(_HELPERS, parts.get("command") or ""):
        return None
    if "bare" in parts and not _ends_output(lead, parts["signal"]):
        return None
    told = line.text[: match.start("code")].rstrip("'\"") if parts.get("code") else lead
    if is_quoted(window, line, lead if teller is Teller.SHELL else told):
        return None
    return Sighting(teller, evidence, line.start, line.end, lead)


def _ends_output(lead: str, word: str) -> bool:
    """Whether a shell can have put this word after `lead`, a line that the process left open."""
    if word in ("Abort", "Terminated"):
        return False
    place = place_of(lead.strip())
    if not lead or (place and place.state in ("running", "between", "collecting")):
        return True
    return lead.endswith(("]", "...", "... ")) or (lead[-1] not in " (_=" and " " in word)
