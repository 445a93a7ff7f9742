"""Recurrent layers in plain torch: each is a function of one sequence's rows and its state."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from archzoo.kernels.batch import Batch
from archzoo.kernels.reference.elementwise import activate, normalize
from archzoo.kernels.specs import Act, Convolution, DeltaRule

L2_EPS = 1e-6
"""Added to the squared length of a query or a key before it is scaled to one."""
_CHUNK = 64
Scan = Callable[..., Sequence[Tensor]]


def by_sequence(
    scan: Scan,
    inputs: Sequence[Tensor],
    memory: Sequence[Tensor],
    batch: Batch,
) -> Tensor:
    """Run `scan(*rows, *states) -> (output, *new states)` on each sequence of a batch."""
    indices, outputs = batch.host, []
    starts = indices.row_starts.tolist()
    slots = zip(indices.states_in.tolist(), indices.states_out.tolist(), strict=True)
    for start, end, (source, target) in zip(starts[:-1], starts[1:], slots, strict=True):
        if start == end:
            continue
        # A copy, since other requests may yet start from the same slot.
        old = [
            pool[source].clone() if source >= 0 else torch.zeros_like(pool[0]) for pool in memory
        ]
        output, *new = scan(*(x[start:end] for x in inputs), *old)
        outputs.append(output)
        if target >= 0:
            for pool, state in zip(memory, new, strict=True):
                pool[target] = state
    return F.pad(torch.cat(outputs), (0, 0, 0, len(inputs[0]) - starts[-1]))


def by_token(scan: Scan, streams: int) -> Scan:
    """`scan` as decoding would run it, so that a sequence's chunks cannot change a bit."""

    def run(*tensors: Tensor) -> Sequence[Tensor]:
        states, outputs = tensors[streams:], []
        for row in range(len(tensors[0])):
            output, *new = scan(*(x[row : row + 1].clone() for x in tensors[:streams]), *states)
            outputs.append(output)
            states = tuple(
                torch.empty_like(old).copy_(own) for old, own in zip(states, new, strict=True)
            )
        return torch.cat(outputs), *states

    return run


def convolve(x: Tensor, spec: Convolution, state: Tensor, batch: Batch, exact: bool) -> Tensor:
    """[rows, channels]. `x` may be some columns of a wider tensor."""
    scan = partial(_convolve, spec)
    return by_sequence(by_token(scan, 1) if exact else scan, [x], [state], batch)


def delta_rule(
    qkv: Tensor, z: Tensor, ba: Tensor, spec: DeltaRule, state: Tensor, batch: Batch, exact: bool
) -> Tensor:
    """From [q | k | v], z and [b | a] to z's shape. `z` may be some columns of a wider tensor."""
    scan = partial(_delta_rule, spec)
    return by_sequence(by_token(scan, 3) if exact else scan, [qkv, z, ba], [state], batch)


def _convolve(spec: Convolution, x: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
    after = None
    if spec.gated:
        before, after, x = x.chunk(3, -1)
        x = before * x
    rows, seen = len(x), torch.cat([past, x])
    y = torch.zeros_like(x, dtype=torch.float32)
    for tap, weight in enumerate(spec.weight[:, 0].float().T):
        y.addcmul_(seen[tap : tap + rows], weight)
    y = y if spec.bias is None else y + spec.bias
    y = y if spec.act is None else activate(y, spec.act)
    return (y if after is None else y * after).to(x.dtype), seen[rows:]


def _delta_rule(
    spec: DeltaRule, qkv: Tensor, z: Tensor, ba: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    heads, key_size, value_size = state.shape
    qk, v = qkv.float().split([2 * spec.key_heads * key_size, heads * value_size], -1)
    qk = qk.unflatten(1, (-1, key_size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()
    q, k = qk.repeat_interleave(heads // spec.key_heads, 1).chunk(2, 1)
    b, a = ba.float()[..., None].chunk(2, 1)
    decay = -spec.a_log.float().exp()[:, None] * F.softplus(a + spec.dt_bias.float()[:, None])
    values = q * key_size**-0.5, k, v.unflatten(1, (heads, -1)), b.sigmoid(), decay
    outputs = []
    for chunk in zip(*(x.transpose(0, 1).split(_CHUNK, 1) for x in values), strict=True):
        output, state = (_one_token if chunk[0].shape[1] == 1 else _one_chunk)(state, *chunk)
        outputs.append(output.transpose(0, 1))
    y = normalize(torch.cat(outputs).flatten(0, 1), spec.norm).view(z.shape)
    return (y * activate(z.float(), Act(spec.gate))).to(z.dtype), state


def _one_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    state = state * decay.exp()
    state.addcmul_(k.mT, beta * (v - k @ state))
    return q @ state, state


def _one_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Values are [heads, tokens, size], and `decay` is a logarithm.

    A token's update to the state is linear in the earlier ones' updates: a triangular system.
    """
    # Summed span by span, since a difference of running sums would lose the small ones.
    between = decay.expand(-1, -1, decay.shape[1]).tril(-1).cumsum(1).exp().tril()
    kept = decay.cumsum(1).exp()
    written = torch.linalg.solve_triangular(
        beta * (k @ k.mT) * between,
        beta * (v - kept * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    output = kept * (q @ state) + (q @ k.mT * between) @ written
    return output, kept[:, -1:] * state + (k.mT * between[:, -1:]) @ written
