"""One TP rank's attention heads, and the QK norm that spans the heads of all ranks."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from archzoo.kernels.specs import Add, Norm
from archzoo.layers.parallel.partition import Part, Partition, Sharder
from archzoo.layers.parallel.streams import local_columns
from archzoo.layers.stream import Stream


class HeadShard(NamedTuple):
    """With fewer KV heads than ranks, each KV head is replicated on neighbouring ranks."""

    heads: int
    kv_heads: int
    inputs: Partition
    """Of [q | k | v]."""
    outputs: Partition

    @classmethod
    def of(
        cls, sharder: Sharder, heads: int, kv_heads: int, widths: Iterable[int], value_dim: int
    ) -> "HeadShard":
        """`widths` are those of q, and of whichever of k and v are projected."""
        pieces, (q, *kv) = min(kv_heads, sharder.size), widths
        inputs = sharder.partition(q, *((width, pieces) for width in kv))
        outputs = sharder.partition(heads * value_dim)
        return cls(heads // sharder.size, kv_heads // pieces, inputs, outputs)

    def by_head(self, columns: int) -> Partition:
        """Of a value that has this many columns for each query head."""
        group, length = self.outputs.group, self.heads * columns
        return Partition(group, (Part(group.size * length, group.size, length),))

    def normed(self, x: Stream, q_norm: Norm, k_norm: Norm) -> Tensor:
        """The rank's [q | k | v], after RMS norms over all queries and over all keys."""
        partition, norms = self.inputs, (q_norm, k_norm)
        if x._step.backend.deterministic:
            return partition.take(self._normed_whole(x, norms))
        *qk, v = local_columns(x, partition).split([part.length for part in partition.parts], -1)
        qk = [part.float() for part in qk]
        # Averaging the ranks' means counts a replicated KV head only once.
        means = torch.stack([part.square().mean(-1, keepdim=True) for part in qk])
        group = partition.group
        rstds = group.all_reduce(means).div_(group.size).add_(q_norm.eps).rsqrt_()
        starts, results = (0, partition.parts[0].size), []
        for part, rstd, norm, span, start in zip(
            qk, rstds, norms, partition.spans[:2], starts, strict=True
        ):
            weight = norm.weight.narrow(0, span.whole.start - start, len(span.whole))
            results.append((part * rstd * weight).to(v.dtype))
        return torch.cat([*results, v], -1)

    def _normed_whole(self, x: Stream, norms: tuple[Norm, Norm]) -> Tensor:
        """Batch-invariant: on a GPU, torch's order of summation depends on the number of rows."""
        step, results = x._step, []
        *qk, v = x.tensor().split([part.size for part in self.inputs.parts], -1)
        for part, norm in zip(qk, norms, strict=True):
            _, normed = step.backend.add_norm(
                part.contiguous()[None], step.dtype, None, Add(), norm
            )
            assert normed is not None
            results.append(normed)
        return torch.cat([*results, v], -1)
