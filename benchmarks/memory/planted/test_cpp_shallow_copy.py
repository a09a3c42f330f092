import shapes


def test_blank():
    assert shapes.blank_image(64) == bytes(64)
