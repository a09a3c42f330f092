import owners


def test_compute():
    assert owners.compute(-4) == 5
