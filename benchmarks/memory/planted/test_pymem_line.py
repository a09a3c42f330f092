import buffers


def test_lines():
    for length in range(1000, 1100):
        assert len(buffers.end_line(b"x" * length)) == length + 2
