import careful


def test_blocked_signals():
    assert careful.blocked_signals()
