import numpy


def test_repeat_in_place():
    for _ in range(20):
        words = numpy.array(["crash"] * 100)
        words *= 40
        assert words.shape == (100,)
