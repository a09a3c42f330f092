import buffers


def test_whole():
    assert buffers.gradient(16, 32)


def test_ragged():
    for width in range(33, 40):
        assert buffers.gradient(16, width)
