import filters


def test_unfinished():
    filters.Stream()


def test_finished():
    filters.Stream().finish()
