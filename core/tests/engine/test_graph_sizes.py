"""Which steps run as CUDA graphs, and how far they are padded."""

import pytest

from archzoo.engine.runner.cuda_graphs import max_rows, pad
from archzoo.kernels.batch import Shape


@pytest.mark.parametrize(
    ("width", "room", "rows"),
    [
        (1024, 8192, 8192),
        (2048, 8192, 2048),
        (2560, 8192, 1024),
        (16384, 8192, 1024),
        (64, 3000, 2048),
    ],
)
def test_a_narrower_model_has_larger_graphs(width, room, rows):
    assert max_rows(width, room) == rows


@pytest.mark.parametrize("power", [1024, 2048, 8192])
def test_large_prefills_share_eight_sizes_up_to_a_power_of_two(power):
    sizes = range(power // 2 + 1, power + 1)
    padded = {rows: pad(Shape(rows, 1, False, True)).rows for rows in sizes}
    assert len(set(padded.values())) == 8
    assert all(rows <= size <= min(rows * 9 / 8, power) for rows, size in padded.items())
