import careful


def test_realloc_chain():
    assert careful.realloc_chain()
