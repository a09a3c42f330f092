import careful


def test_avx():
    assert careful.avx()
