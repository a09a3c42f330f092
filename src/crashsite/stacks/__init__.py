"""Turn a `snapshot.Snapshot` of a process into evidence, with `evidence.read_evidence`.

This file imports nothing, because every run imports the snapshot's types as it starts.
"""
