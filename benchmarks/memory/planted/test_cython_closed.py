import filters


def test_closed_table():
    table = filters.Table()
    table.close()
    assert table.corner() == 0
