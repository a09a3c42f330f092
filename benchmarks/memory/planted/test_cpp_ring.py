import shapes


def test_outline():
    assert len(shapes.outline(100)) == 1600
