import buffers


def test_even():
    assert buffers.parallel_ramp(400)


def test_odd():
    assert buffers.parallel_ramp(401)
