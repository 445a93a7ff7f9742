import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import NO_TOKEN, LogitEdits, SamplingBatch, cdiv

pytestmark = [pytest.mark.one_dtype, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def sample(backend, logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    rows, device = len(logits), logits.device
    generator = torch.Generator().manual_seed(1)
    seeds = torch.randint(-(2**31), 2**31, (2, rows), generator=generator).int().to(device)
    settings = float(temperature), top_k, top_p, min_p
    fields = [torch.full((rows,), value, device=device) for value in settings]
    fields[1] = fields[1].int()
    out = torch.full((rows,), -7, dtype=torch.int32, device=device)
    draw = SamplingBatch(
        *fields, *(seed.clone() for seed in seeds), torch.arange(rows, device=device).int()
    )
    backend.sample(logits, draw, settings[1:] != (0, 1, 0), out)
    return out.tolist()


@pytest.mark.parametrize("vocab", [97, 9001])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.8},
        {"temperature": 5, "top_k": 3},
        {"temperature": 1, "top_k": 20000},
        {"temperature": 1.5, "top_p": 0.3},
        {"temperature": 2, "top_k": 12, "top_p": 0.5},
        {"temperature": 1.2, "min_p": 0.2},
        {"temperature": 1, "top_p": 1e-20},
    ],
    ids=str,
)
def test_the_same_seeds_give_the_same_tokens_as_torch(rig, vocab, options):
    logits = rig.random(12, vocab, scale=2)
    logits[:, ::5] = -torch.inf
    logits[:, 1] = torch.finfo(torch.float32).min
    assert sample(rig.backend, logits, **options) == sample(TorchBackend(), logits, **options)


@pytest.mark.parametrize(("top_k", "top_p"), [(3000, 1.0), (0, 0.6), (9, 0.9)])
def test_the_threshold_with_ties_and_with_the_best_logits_in_one_lane(rig, top_k, top_p):
    from archzoo.kernels.triton.sampling import thresholds_of

    logits = rig.random(3, 40000)
    logits[1, 5::8192] += 6
    logits[2] = logits[2].mul(8).round() / 8
    fields = [torch.full((3,), x, device=rig.device) for x in (1.5, top_k, top_p, 0.0)]
    found = thresholds_of(rig.backend.gpu, logits, SamplingBatch(*fields, None, None, None))
    for row, threshold in zip(logits.double(), found, strict=True):
        row = row[row >= row.topk(top_k or len(row)).values[-1]]
        shares = (row / 1.5).softmax(0)
        assert threshold in row and shares[row > threshold].sum() < top_p + 1e-6
        assert shares[row >= threshold].sum() > top_p - 1e-6 and (
            top_p < 1 or threshold == row.min()
        )


def test_a_greedy_tie_goes_to_the_first_token(rig):
    logits = torch.zeros(1, 5000, device=rig.device)
    logits[0, [2100, 2101, 4999]] = 1
    assert sample(rig.backend, logits, 0) == [2100]


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1, "top_k": 4, "top_p": 0.5}]
)
def test_logits_that_are_not_finite_give_no_token(rig, options):
    logits = rig.random(4, 5000)
    logits[0, 4000], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    tokens = sample(rig.backend, logits, **options)
    assert tokens[:3] == [NO_TOKEN] * 3 and tokens[3] >= 0


@pytest.mark.parametrize("tables", ["counts biases", "", "biases", "counts"])
@pytest.mark.parametrize(("vocab", "spare"), [(4500, 3), (97, 0)])
def test_bias_penalties_and_bitmask_are_torchs(rig, vocab, spare, tables):
    def ints(low, high, *shape):
        return torch.randint(low, high, shape, generator=rig.generator).int().to(rig.device)

    rows, width = 16, vocab + spare
    logits, bitmask = rig.random(rows, vocab, scale=3), ints(-(2**31), 2**31, 4, cdiv(width, 32))
    edits = LogitEdits(
        *ints(-1, 4, 3, rows),
        rig.random(rows).abs() + 0.5,
        *rig.random(2, rows),
        unread=ints(-1, 8, 3, rows),
        sampled=ints(-1, 6, 8),
        counts=ints(-9, 8, 4, width).clamp(min=0) if "counts" in tables else None,
        biases=rig.random(4, width) if "biases" in tables else None,
        bitmask=bitmask,
    )
    expected = TorchBackend().edit_logits(logits, edits)
    torch.testing.assert_close(rig.backend.edit_logits(logits, edits), expected)
