import filters
import numpy


def test_labels():
    sizes = numpy.zeros(500)
    filters.label_sizes(numpy.arange(510), sizes)
    assert sizes[0] == 1.5
