import buffers


def test_long_names():
    for length in range(2000, 2400):
        assert len(buffers.normalize("n" * length)) == length
