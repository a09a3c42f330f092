import buffers


def test_short():
    assert len(buffers.squares(100)) == 800


def test_long():
    assert len(buffers.squares(1000)) == 8000
