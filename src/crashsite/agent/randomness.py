"""Give a successor the random numbers that would have come next.

A generator that was seeded goes on from its state after the last test. One that was not is
seeded afresh, since the test that died may have drawn numbers too.
"""

from __future__ import annotations

import gc
import pickle
import random
import sys
from typing import Any

from . import compat, host

_WORDS = 624
_MOST_TWISTS = 500
_MASK = 0xFFFFFFFF
_LARGEST_SEED = 1 << 64


def _classes() -> set[Any]:
    numpy = sys.modules.get("numpy.random")
    return {random.Random, getattr(numpy, "Generator", None), getattr(numpy, "RandomState", None)}


def seeded_in(variables: dict[str, Any]) -> dict[str, Any]:
    """Those of a module's variables that are generators, and may have been seeded."""
    classes = _classes()
    found = [(name, x) for name, x in list(variables.items()) if type(x) in classes]
    return {name: generator for name, generator in found if not _is_unseeded(generator)}


def shared_generators() -> dict[str, Any]:
    """The generators that libraries keep for everyone."""
    return {
        "random": getattr(random.getstate, "__self__", None),
        "numpy": getattr(getattr(sys.modules.get("numpy.random"), "rand", None), "__self__", None),
        "faker": getattr(sys.modules.get("faker.generator"), "random", None),
    }


def get_state(generator: Any) -> Any:
    if type(generator) is random.Random:
        return generator.getstate()
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.bit_generator.state)


def set_state(generator: Any, state: Any) -> None:
    if type(generator) is random.Random:
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)


def reseed_unseeded() -> None:
    """In a forked successor: renew each generator that took its seed from the operating system."""
    classes = _classes()
    for each in [x for x in gc.get_objects() if type(x) in classes and _is_unseeded(x)]:
        bits = getattr(each, "bit_generator", None)
        set_state(each, get_state(type(each)(type(bits)()) if bits else type(each)()))
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    if torch is not None and torch.initial_seed() > _MASK:
        torch.seed()


def _is_unseeded(generator: Any) -> bool:
    if type(generator) is not random.Random:
        entropy = compat.numpy_entropy(generator)
        return type(entropy) is int and entropy >= _LARGEST_SEED
    words = generator.getstate()[1]
    is_shared = generator is getattr(random.getstate, "__self__", None)
    if is_shared and host.first_random_state and _follows(host.first_random_state, words):
        return True
    return _has_long_key(words)


def _is_fresh(words: tuple[int, ...]) -> bool:
    """Whether a Mersenne Twister has drawn no number since it was seeded."""
    return words[0] == 1 << 31 and words[_WORDS] == _WORDS


def _follows(first: Any, words: tuple[int, ...]) -> bool:
    """Whether a Mersenne Twister gets from one state to the other just by drawing numbers."""
    probe = random.Random(0)
    probe.setstate(first)
    for _ in range(1 if _is_fresh(words) else _MOST_TWISTS):
        if probe.getstate()[1][:_WORDS] == words[:_WORDS]:
            return True
        probe.getrandbits(32 * _WORDS)
    return False


def _has_long_key(words: tuple[int, ...]) -> bool:
    """Undo MT19937's seeding. A seed that a person gave is short, and so repeats in the key."""
    if not _is_fresh(words):
        return False

    def mixed(word: int, factor: int) -> int:
        return (word ^ word >> 30) * factor & _MASK

    base = [19650218]
    for index in range(1, _WORDS):
        base.append(mixed(base[-1], 1812433253) + index & _MASK)
    middle = {i: (words[i] + i & _MASK) ^ mixed(words[i - 1], 1566083941) for i in range(3, _WORDS)}
    key = [middle[i] - (base[i] ^ mixed(middle[i - 1], 1664525)) & _MASK for i in range(4, _WORDS)]
    return len(set(key)) > _WORDS // 2
