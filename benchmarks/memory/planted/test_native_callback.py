import objects


def test_listener():
    events = []
    objects.download(lambda event: events.append(event))
    assert events == ["done"]
