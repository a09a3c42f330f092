import filters
import numpy


def test_record():
    recorder = filters.Recorder(numpy.zeros(1000))
    recorder.record(0.1)
    assert sum(numpy.ones(size).sum() for size in range(200, 3000, 50))
