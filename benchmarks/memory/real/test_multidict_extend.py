from multidict import MultiDict


def test_extend_with_itself():
    for count in range(1, 60):
        headers = MultiDict((f"x-{number}", number) for number in range(count))
        headers.extend(headers)
        assert len(headers) == 2 * count
