"""A real crash with nothing but NumPy: a file is rewritten while an array still maps it."""

import numpy as np


def test_mean():
    assert np.ones(4).mean() == 1


def test_reload(tmp_path):
    path = tmp_path / "signal.npy"
    np.save(path, np.ones(100_000))
    signal = np.load(path, mmap_mode="r")
    np.save(path, np.ones(10))
    assert signal.sum() == 100_000


def test_peak():
    assert np.arange(4).max() == 3
