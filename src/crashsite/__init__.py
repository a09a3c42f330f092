"""crashsite finds out why Python died."""
