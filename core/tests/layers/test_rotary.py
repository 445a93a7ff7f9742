import torch
from hypothesis import given
from hypothesis import strategies as st

from archzoo.kernels.reference.attention import rotate
from archzoo.kernels.reference.backend import TorchBackend
from archzoo.layers import PagedAttention, RopeSpec, Rotary
from archzoo.layers.stream import Step
from attention_cases import batch_of

SCALINGS = [
    {},
    {"kind": "linear", "factor": 4.0},
    {"kind": "yarn", "factor": 4.0, "original_length": 64},
    {"kind": "llama3", "factor": 8.0, "original_length": 64}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
]
position = st.integers(0, 500)


@given(
    scaling=st.sampled_from(SCALINGS),
    theta=st.floats(10, 1e6),
    interleaved=st.booleans(),
    partial=st.sampled_from([0.25, 0.5, 1.0]),
    size=st.sampled_from([8, 24, 64]),
    pair=st.tuples(position, position),
    shift=position,
)
def test_fixed_frequencies_see_relative_position_only(
    scaling, theta, interleaved, partial, size, pair, shift
):
    rotary = Rotary(RopeSpec(theta=theta, interleaved=interleaved, partial=partial, **scaling))
    PagedAttention(1, size, rotary=rotary)
    vectors = torch.randn(2, 1, size, generator=torch.Generator().manual_seed(size))

    def score(query, key):
        positions = torch.tensor([query, key], dtype=torch.int32)
        frequencies = rotary.frequencies(positions, positions + 1)
        q, k = rotate(vectors, TorchBackend().rotation(positions, frequencies, 1.0), interleaved)
        return (q * k).sum().item()

    query, key = pair
    # An fp32 angle under 1,000 radians is off by at most 2**-15, and four angles take part.
    bound = 2**-13 * vectors.norm(dim=-1).prod().item()
    assert abs(score(query + shift, key + shift) - score(query, key)) <= bound
    assert max(abs(score(query + step, key) - score(query, key)) for step in (1, 2, 3)) > bound


def test_layers_share_a_table_unless_their_frequencies_are_learned():
    class Learned(Rotary):
        def __init__(self, value):
            super().__init__(RopeSpec())
            self.weight = torch.nn.Parameter(torch.full((1,), value))

        def frequencies(self, positions, prompt_lengths):
            return self.weight

    rotaries = Rotary(RopeSpec()), Rotary(RopeSpec()), Learned(0.25), Learned(0.5)
    for rotary in rotaries:
        PagedAttention(1, 2, rotary=rotary)
    batch, _ = batch_of(torch.device("cpu"), [(1, 1)], [], padded=False)
    step = Step(TorchBackend(), batch, {}, torch.float32)
    first, second, *learned = (rotary._rotation(step) for rotary in rotaries)
    assert first is second
    torch.testing.assert_close(torch.cat(learned)[:, 1], torch.tensor([0.25, 0.5]).sin())
