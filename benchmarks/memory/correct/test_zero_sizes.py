import careful


def test_zero_sizes():
    assert careful.zero_sizes()
