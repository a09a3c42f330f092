"""Counts, times, shares and labelled rows as text."""

from collections.abc import Sequence

from crashsite.render._safe import printable

_FEW = 5
_INDENT = " " * 11


def few(names: list[str]) -> list[str]:
    return names[:_FEW] + [f"and {len(names) - _FEW} more"] * (len(names) > _FEW)


def row(label: str, lines: Sequence[str]) -> str:
    return f"  {label:<11}" + f"\n  {_INDENT}".join(printable(line) for line in lines)


def some(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def minute(time: str | None) -> str:
    return (time or "")[:16].replace("T", " ")


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def at_least(confidence: float) -> str:
    """Rounded down, so that it never claims more than the runs showed."""
    return f"{int(confidence * 1000 + 1e-6) / 10:g}%"
