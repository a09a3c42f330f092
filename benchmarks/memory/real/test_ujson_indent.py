import ujson


def test_wide_indent():
    rows = ["x" * 20_000, [[[1, 2, 3]]]]
    assert ujson.loads(ujson.dumps(rows, indent=30_000)) == rows
