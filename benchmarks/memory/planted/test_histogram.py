import buffers


def test_ascii():
    assert len(buffers.histogram(b"plain")) == 512


def test_binary():
    kept = [buffers.histogram(bytes(range(256))) for _ in range(200)]
    assert len(kept) == 200
