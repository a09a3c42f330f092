import filters


def test_one_tap():
    assert filters.convolve(300, 1) == 0.25


def test_many_taps():
    assert filters.convolve(300, 9) == 0.25
