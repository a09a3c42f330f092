import shapes


def test_distances():
    assert len(shapes.distances(30)) == 3480
