import buffers


def test_narrow():
    assert buffers.pad_signal(100, 4)


def test_wide():
    assert buffers.pad_signal(100, 12)
