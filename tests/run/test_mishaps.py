import mishaps
import pytest


@pytest.mark.parametrize("seed", range(12))
def test_no_mishap_hangs_leaves_an_orphan_loses_a_result_or_ends_green(project, seed):
    mishaps.check(project, seed)
