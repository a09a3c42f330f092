import objects


def test_pairs():
    rows = [{number, -1} for number in range(100)]
    for index, row in enumerate(rows):
        assert objects.with_index(index, row)[0] == index
    assert all(-1 in row for row in rows)
