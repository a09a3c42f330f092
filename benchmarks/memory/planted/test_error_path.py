import owners


def test_good():
    assert owners.read_header("a: b")
    owners.close_reader()


def test_bad():
    assert not owners.read_header("nonsense")
    owners.close_reader()
