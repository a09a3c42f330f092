import careful


def test_forked():
    assert careful.forked()
