import buffers


def test_short():
    assert len(buffers.squares(100)) == 800


def test_long():
    kept = [buffers.squares(count) for count in range(300, 3000, 100)]
    assert len(kept[0]) == 2400
