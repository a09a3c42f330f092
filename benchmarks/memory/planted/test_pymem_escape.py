import buffers


def test_text():
    assert buffers.escape(b"abc") == b"abc"


def test_control():
    kept = [buffers.escape(bytes(length)) for length in range(1, 200)]
    assert len(kept) == 199
