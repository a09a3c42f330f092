from concurrent.futures import ThreadPoolExecutor

import objects


def test_rows():
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(len, pool.map(objects.build_rows, [50_000] * 16))) == 800_000
