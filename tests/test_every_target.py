from collections import Counter

import pytest

from tests.every_target import TARGETS, misses


@pytest.mark.parametrize(
    ("count", "targets"),
    [
        (2, [name for name in TARGETS if name not in ("cuda", "triton")]),
        *(pytest.param(100, [name], marks=pytest.mark.slow, id=name) for name in TARGETS),
    ],
)
def test_random_cells_agree_with_the_reference(count, targets):
    tried = Counter()
    assert not list(misses(0, count, targets, tried))
    assert set(tried) == set(targets)
