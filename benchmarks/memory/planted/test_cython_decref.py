import filters


def test_unregister():
    kept = [{number, -1} for number in range(100)]
    handlers = dict(enumerate(kept))
    for key in range(100):
        filters.unregister(handlers, key)
    assert all(-1 in handler for handler in kept)
