import buffers


def test_positive():
    assert buffers.format_number(1234, 4) == b"1234"


def test_negative():
    assert buffers.format_number(-1234, 4) == b"-1234"
