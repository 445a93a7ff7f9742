"""One rank's attention heads, and the norm that spans the heads of all ranks."""

from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.kernels.specs import Add, Norm
from archzoo.layers.parallel.partition import Partition, Split
from archzoo.layers.parallel.streams import own
from archzoo.layers.stream import Stream


class HeadShare(NamedTuple):
    """With fewer key/value heads than ranks, neighbours hold the same one."""

    queries: int
    keys: int
    inputs: Partition
    """Of [q | k | v]."""
    outputs: Partition

    @classmethod
    def of(cls, split: Split, heads: int, kv_heads: int, size: int) -> "HeadShare":
        pieces = min(kv_heads, split.size)
        q, kv = heads * size, (kv_heads * size, pieces)
        return cls(heads // split.size, kv_heads // pieces, split.cut(q, kv, kv), split.cut(q))

    def normed(self, x: Stream, q_norm: Norm, k_norm: Norm) -> Tensor:
        """The rank's [q | k | v], after RMS norms over all queries and over all keys."""
        cut, norms = self.inputs, (q_norm, k_norm)
        if x._step.backend.deterministic:
            return cut.take(self._normed_whole(x, norms))
        *qk, v = own(x, cut).split([part.length for part in cut.parts], -1)
        qk = [part.float() for part in qk]
        # Each rank's mean stands for its piece, so a head that several hold still counts once.
        means = torch.stack([part.square().mean(-1, keepdim=True) for part in qk])
        inverses = cut.group.all_reduce(means).div_(cut.group.size).add_(q_norm.eps).rsqrt_()
        starts, results = (0, cut.parts[0].size), []
        for part, inverse, norm, span, start in zip(
            qk, inverses, norms, cut.spans[:2], starts, strict=True
        ):
            gain = norm.weight.narrow(0, span.whole.start - start, len(span.whole))
            results.append((part * inverse * gain).to(v.dtype))
        return torch.cat([*results, v], -1)

    def _normed_whole(self, x: Stream, norms: tuple[Norm, Norm]) -> Tensor:
        """On a GPU, torch sums in an order that depends on the rows. The backend does not."""
        step, results = x._step, []
        *qk, v = x.tensor().split([part.size for part in self.inputs.parts], -1)
        for part, norm in zip(qk, norms, strict=True):
            _, normed = step.backend.add_norm(
                part.contiguous()[None], step.dtype, None, Add(), norm
            )
            assert normed is not None
            results.append(normed)
        return torch.cat([*results, v], -1)
