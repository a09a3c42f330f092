import shapes


def test_remove():
    shapes.add_shapes()
    shapes.remove_shape()


def test_area():
    assert shapes.total_area() == 4
