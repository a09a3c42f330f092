import objects


def test_lookup():
    settings = {number: [str(number), "default"] for number in range(300)}
    for key in settings:
        assert len(objects.find_setting(settings, key)) == 2
    for key, value in settings.items():
        assert value == [str(key), "default"]
