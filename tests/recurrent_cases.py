"""Ragged batches for recurrent layers, with every way in which states are read and written."""

import numpy as np
import torch

from archzoo.kernels.batch import Batch, BatchIndices, Shape

SLOTS = 9
# Each sequence is (rows, the slot that it reads, the slot that it writes). The decodes come first.
BATCHES = {
    "decodes": ([(1, 0, 0), (1, 1, 5), (1, 1, 6), (1, -1, 7)], []),
    "mixed": ([(1, 0, 0)], [(70, -1, 4), (2, 1, 5), (33, 2, 2), (1, -1, 7), (16, 1, 8)]),
}
CHAINS = [(1, 0, 0), (1, 0, 4), (1, 4, 5), (1, 1, 1), (1, 2, 6), (1, 6, 7)], []
"""A verify step, in which a row may read the slot that the row before it writes."""
WRITTEN = 3
"""The slots that hold a state beforehand. The rest hold NaN."""


def batch_of(device, decodes, prefills, padding=0):
    """With `padding`, that many more rows and sequences."""
    sizes, sources, targets = zip(*decodes, *prefills, *[(0, -1, -1)] * padding, strict=True)
    given = {"decoding": [len(decodes)], "row_starts": np.cumsum([0, *sizes])}
    given |= {"states_in": sources, "states_out": targets}
    links = [0]
    for source, before in zip(sources[1:], targets, strict=False):
        links.append(links[-1] + 1 if source == before >= 0 else 0)
    given["links"] = links
    host = {name: np.array(given.get(name, []), np.int32) for name in BatchIndices.__annotations__}
    on_device = {name: torch.from_numpy(values).to(device) for name, values in host.items()}
    shape = Shape(sum(sizes) + padding, len(sizes), bool(decodes), bool(prefills))
    shape = shape._replace(chained=any(links), state_links=max(links))
    return Batch(shape, 64, BatchIndices(**on_device), BatchIndices(**host))
