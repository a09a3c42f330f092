import careful


def test_libc_blocks():
    assert careful.libc_blocks()
