"""What the interpreter cannot show."""

import pytest
import torch

from archzoo import ArchzooWarning
from archzoo.kernels.select import select_backend
from archzoo.kernels.specs import Act, LoraUpdate
from attention_cases import BATCHES, LAYERS, check_attention

pytestmark = pytest.mark.gpu


@pytest.fixture
def bf16(make_rig):
    return make_rig("cuda", torch.bfloat16)


@pytest.fixture
def flashinfer():
    pytest.importorskip("flashinfer", reason="needs the flashinfer extra")
    return select_backend("flashinfer", torch.device("cuda"))


def test_slots_past_two_billion_elements(bf16):
    layer = {"sizes": (2, 1, 64), "pairs": 32}
    check_attention(bf16, bf16.backend, BATCHES["mixed"], layer, first_slot=2**25)


@pytest.mark.parametrize("sequences", BATCHES)
@pytest.mark.parametrize(
    "layer",
    [
        LAYERS["grouped"],
        {"sizes": (7, 1, 128), "pairs": 16, "norm": "shared"},
        {"sizes": (4, 2, 64), "pairs": 32, "window": 5, "soft_cap": 1.0},
    ],
    ids=["grouped", "seven to one", "window and cap"],
)
def test_flashinfer_attention(bf16, flashinfer, sequences, layer):
    check_attention(bf16, flashinfer, BATCHES[sequences], layer)
    assert flashinfer._planners and not flashinfer._declined


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"slopes": True}, "position bias"),
        ({"block_mask": True}, "block mask"),
        ({"sizes": (2, 1, 96)}, "96"),
    ],
)
def test_flashinfer_leaves_to_triton_what_it_would_drop(bf16, flashinfer, extra, reason):
    with pytest.warns(ArchzooWarning, match=reason):
        check_attention(bf16, flashinfer, BATCHES["mixed"], LAYERS["grouped"] | extra)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("rank", "act"), [(32, Act("silu", gated=True)), (384, None)])
def test_lora_on_a_wide_layer(bf16, rank, act, deterministic):
    backend, x = bf16.deterministic() if deterministic else bf16.backend, bf16.random(300, 512)
    sizes = (28672, 512), (rank, 512), (28672, rank)
    weight, down, up = (bf16.random(*size, scale=size[1] ** -0.5) for size in sizes)
    y = x.float() @ (weight.float() + up.float() @ down.float()).T
    expected = y if act is None else torch.nn.functional.silu(y[:, :14336]) * y[:, 14336:]
    whole = None
    for rows in 300, 64, 20, 1:
        update = LoraUpdate(backend.lora_shrink(x[:rows], down, None, None), up)
        [ours] = backend.lora_proj(x[:rows], weight, None, None, act, update, split=False)
        bf16.check(ours, expected[:rows])
        whole = ours if whole is None else whole
        assert not deterministic or torch.equal(ours, whole[:rows])


@pytest.mark.parametrize(("outputs", "width"), [(1024, 2048), (16384, 1024)])
def test_a_deterministic_matmul_is_batch_invariant(bf16, outputs, width):
    backend, x = bf16.deterministic(), bf16.random(3000, width)
    weight = bf16.random(outputs, width, scale=width**-0.5)
    whole = backend.in_proj(x, weight, fp32=True)
    bf16.check(whole, x.float() @ weight.float().T)
    for rows in 1, 20, 50, 100, 200, 400:
        assert torch.equal(backend.in_proj(x[7 : 7 + rows], weight, fp32=True), whole[7 : 7 + rows])
