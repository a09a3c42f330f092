import careful


def test_many_blocks():
    assert careful.many_blocks()
