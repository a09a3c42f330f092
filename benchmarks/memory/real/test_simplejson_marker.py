import sys

import pytest
import simplejson


def forget_markers(value):
    sys._getframe(1).f_locals["markers"].clear()
    return "unknown"


def test_default_clears_the_markers():
    for _ in range(200):
        with pytest.raises(KeyError):
            simplejson.dumps(object(), default=forget_markers)
    assert len([str(number) for number in range(10**9, 10**9 + 20_000)]) == 20_000
