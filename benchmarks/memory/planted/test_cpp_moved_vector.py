import shapes


def test_trees():
    for _ in range(50):
        assert shapes.grow_tree(300) == 301
