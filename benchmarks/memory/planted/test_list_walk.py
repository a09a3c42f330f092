import owners


def test_drain():
    for value in range(5):
        owners.enqueue(value)
    assert owners.drain() == 10
