import careful


def test_sse():
    assert careful.sse()
