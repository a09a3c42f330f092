import careful


def test_tagged_pointers():
    assert careful.tagged_pointers()
