"""Make many seeded runs in which something goes wrong, and count those that break a promise.

Usage: python benchmarks/faults.py [RUNS] [FIRST_SEED]

The exit status is 1 if any run broke one.
"""

import io
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/support"))
import mishaps
from live import Project

if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], *["1000", "0"][len(sys.argv) - 1 :]])
    runs, broken = Counter(), Counter()
    for seed in range(first, first + count):
        kind = mishaps.KINDS[seed % len(mishaps.KINDS)]
        runs[kind] += 1
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
            try:
                mishaps.check(Project(Path(folder)), seed)
            except Exception:
                broken[kind] += 1
                print(f"seed {seed}, {kind}:", output.getvalue()[-3000:], file=sys.stderr)
                traceback.print_exc()
    for kind in runs:
        print(f"{kind}: {broken[kind]} of {runs[kind]} runs broke a promise")
    sys.exit(1 if broken.total() else 0)
