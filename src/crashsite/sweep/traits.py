"""Find out where a job ran (system, Python, GPU), from its name, labels and log."""

import re
from functools import lru_cache

from crashsite.model import Environment, Job

_PATTERNS = (
    ("os", r"win(?:dows|32|64)?(?:-64)?", "windows"),
    ("os", r"(?:many|musl)?linux(?:-64)?|ubuntu", "linux"),
    ("os", r"mac(?:os)?|osx(?:-64)?|darwin", "macos"),
    ("arch", r"x86[_-]64|amd64|x64", "x86_64"),
    ("arch", r"aarch64|arm64", "aarch64"),
    ("cuda", r"cuda[ _=-]?(\d+(?:\.\d+)*)", r"\1"),
    ("cuda", r"cu(1\d)(\d)", r"\1.\2"),
    ("driver", r"driver[ _=-]?(\d+(?:\.\d+)*)", r"\1"),
    ("python", r"(?:c?python|py|cp)[ _=-]?3\.?(\d\d?)(?:\.\d+)?(t?)", r"3.\1\2"),
    ("python", r"(?<![\d.])3\.([6-9]|[12]\d)(?:\.\d+)?(t?)(?!\.\d)", r"3.\1\2"),
    ("gpu", r"(?:gpu[ _=-])?(g?[abhpv][1-3]00|t4|l40?s?|a10g?|rtx\w+|mi\d{3}[ax]?)", r"\1"),
    ("gpu", r"gpu[ =](\w*\d\w*)", r"\1"),
    ("driver label", r"driver[ _=-]?(latest|earliest)", r"\1"),
    ("driver label", r"(?<=-)(latest|earliest)(?=-\d+$)", r"\1"),  # as in gpu-l4-latest-1
)
"""A trait's name, how it is written, and its value. The first that matches wins."""
_COMPILED = [
    (name, re.compile(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", re.IGNORECASE), value)
    for name, pattern, value in _PATTERNS
]
_PARTS = re.compile(r" / |[,()\[\]]|: ")
_FILLER = re.compile(r"(?i)(?:[\W_]|latest)*")
_OUTCOME = re.compile(
    r"(?i)[_-]?(?<![a-z])(?:crash|fail|pass|ok|clean|good|bad|success)(?:ed|ure)?(?![a-z])"
)
_THROWAWAY_RUNNER = re.compile(
    r"^(?:GitHub Actions|Hosted Agent).*|-\w{5}-runner-\w{5}$"
    r"|[-_]?(?:\bi-)?[0-9a-f-]*[0-9a-f]{12,}$"
)


def _recognised(text: str) -> tuple[dict[str, str], str]:
    """The traits in `text`, and what is left of it."""
    found: dict[str, str] = {}
    for name, pattern, value in _COMPILED:
        if name not in found and (match := pattern.search(text)):
            found[name] = match.expand(value).lower()
            text = f"{text[: match.start()]} {text[match.end() :]}"
    return found, text


@lru_cache(4096)
def _stated(
    name: str, labels: tuple[str, ...]
) -> tuple[dict[str, str], list[tuple[str, str]], str]:
    """Recognised traits, the others, and the job's purpose."""
    known: dict[str, str] = {}
    others = []
    head, *parts = (part.strip() for part in _PARTS.split(name))
    for kind, texts in (("label", labels), ("matrix", parts)):
        for text in texts:
            found, rest = _recognised(text)
            known |= found
            if not _FILLER.fullmatch(rest):
                others.append((kind, text))
    found, rest = _recognised(head)
    words = [word for word in re.findall(r"[^\W\d_][^\W_]+", rest) if word != "latest"]
    others += [("matrix", word) for word in words[1:]]
    return found | known, others, words[0].lower() if words else ""


def traits(
    job: Job, environment: Environment | None, *, is_file: bool
) -> tuple[list[tuple[str, str]], str]:
    """The job's traits, and its purpose."""
    if is_file:
        known, others, name = _of_file(job.name)
        purpose = ""
    else:
        name = job.name
        known, others, purpose = _stated(name, tuple(job.labels))
    known = known | {"job": name, "runner": _THROWAWAY_RUNNER.sub("", job.runner or "")}
    if environment:
        known |= _logged(environment, known.get("python", ""))
    # A version that is made from the commit tells nothing that the commit does not.
    commit = (job.commit or "\0")[:7]
    if python := known.get("python"):
        known["free-threaded"] = "yes" if python.endswith("t") else "no"
    return [(n, v) for n, v in (*known.items(), *others) if v and commit not in v], purpose


def _of_file(path: str) -> tuple[dict[str, str], list[tuple[str, str]], str]:
    """Find the traits in a path. It may name the outcome, so only clear settings count."""
    folders, _, file = re.sub(r"[\\:]", "/", path).rpartition("/")
    name = re.sub(r"^-?\d+[_-]|(?:\.(?:log|txt|xml|json|out|gz|bz2|xz))+$", "", file)
    name = re.sub(r"(?:[_-](?:run|job)?[_-]?\d+|^(?:run|job)[_-]?\d+[_-]?)(?=$|[_-])", "", name)
    name = _OUTCOME.sub("", name)
    known, others, _ = _stated(name, ())
    if not (matrix := "(" in name or "[" in name) and not known:
        others = []
    return _stated(folders, ())[0] | known, others, name if known or matrix else ""


def _logged(environment: Environment, stated_python: str) -> dict[str, str]:
    found = {f"package {name}": version for name, version in environment.packages.items()}
    if system := _stated(environment.platform or "", ())[0].get("os"):
        found["os"] = system
    if version := re.match(r"\d+\.\d+", environment.python or ""):
        free = environment.free_threaded or stated_python == f"{version[0]}t"
        found["python"] = version[0] + "t" * free
        found["python release"] = (environment.python or "") + "t" * free
    hardware = {
        "gpu model": ", ".join(sorted(set(environment.gpus))),
        "driver": environment.gpu_driver,
        "cpu": environment.cpu,
    }
    return found | {name: value for name, value in hardware.items() if value}
