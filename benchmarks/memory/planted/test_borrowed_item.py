import objects


class Row:
    pass


ROWS = [Row() for _ in range(50)]


def test_count():
    assert objects.count_true(ROWS) == 50


def test_later():
    names = [str(number) * 9 for number in range(5000)]
    assert len([repr(row) for row in ROWS]) < len(names)
    ROWS.clear()
