"""Describe a bad use of a block of memory, whichever tool has seen it."""

from typing import NamedTuple

from crashsite.model.crash import Bug, Culprit, CulpritStacks


class BlockPosition(NamedTuple):
    """Where an address lies: `distance` bytes after, before or inside a block of `size` bytes."""

    distance: int
    side: str
    size: int


def culprit_of(
    bug: Bug,
    action: str,
    position: BlockPosition | None,
    stacks: CulpritStacks,
    block: str = "block",
) -> Culprit:
    """`action` is such as `read`, `write` or `free`. `block` is the word for what was misused."""
    block = f"freed {block}" if bug == "use-after-free" else block
    culprit = Culprit(bug=bug, stacks=stacks, only_read=action == "read")
    act = f"an {action}" if action[0] in "aeiou" else f"a {action}"
    if position:
        distance, side, size = position
        culprit.block_size = size
        culprit.offset = {"after": size + distance, "before": -distance}.get(side, distance)
        block += f" of {_bytes(size)}"
    if action == "free":
        culprit.detail = f"a second free of a {block}"
    elif position and position.side == "inside" and bug == "overflow":
        culprit.detail = f"{act} across the end of a {block}"
    elif position:
        culprit.detail = f"{act} {_bytes(position.distance)} {position.side} a {block}"
    else:
        side = {"overflow": "after", "underflow": "before"}.get(bug, "of")
        culprit.detail = f"{act} {side} a {block}"
    return culprit


def _bytes(count: int) -> str:
    return f"{count:,} byte{'s' * (count != 1)}"
