import buffers


def test_whole():
    assert buffers.receive(b"\x01\x00\x00\x00a") == 97


def test_damaged():
    assert buffers.receive(b"\x00\x00\x00\x70payload") >= 0
