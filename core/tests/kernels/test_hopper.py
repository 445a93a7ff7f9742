"""The warp-specialised kernels, which the interpreter cannot run."""

import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend
from archzoo.kernels.specs import Act
from attention_cases import check_attention

pytestmark = pytest.mark.gpu
TORCH = TorchBackend()


@pytest.fixture(params=["bfloat16", "float16"])
def hopper(request, make_rig, monkeypatch):
    """A rig that notes the kernels that it launches."""
    rig = make_rig("cuda", getattr(torch, request.param))
    gpu, launch, rig.launched = rig.backend.gpu, rig.backend.gpu.launch, set()
    if not gpu.warp_specialises:
        pytest.skip("needs sm_90")

    def noting(kernel, *arguments, **options):
        rig.launched.add(kernel.__name__)
        launch(kernel, *arguments, **options)

    monkeypatch.setattr(gpu, "launch", noting)
    return rig


@pytest.mark.parametrize(
    "layer",
    [
        {"sizes": (8, 2, 128), "pairs": 64},
        {"sizes": (7, 1, 64), "pairs": 16, "sinks": True},
        {"sizes": (2, 2, 128), "norm": "shared"},
    ],
    ids=["four to one", "seven to one, with sinks", "one to one"],
)
def test_prefill_with_nan_in_all_padding_and_unused_cache(hopper, layer):
    for sequences in [
        ([], [(0, 1000)]),
        ([], [(1536, 512)]),
        ([(70, 1), (5, 1)], [(0, 1), (700, 333), (127, 2), (64, 64), (0, 129), (300, 1)]),
    ]:
        check_attention(hopper, hopper.backend, sequences, layer)
    assert "_hopper_prefill" in hopper.launched and "_prefill" not in hopper.launched


@pytest.mark.parametrize(
    ("rows", "outputs", "width", "act"),
    [
        (40, 8200, 1096, Act("silu", True)),
        (100, 4096, 4096, None),
        (200, 50257, 256, None),
        (256, 6144, 2048, Act("gelu")),
        (3001, 1000, 328, Act(1.702, True, 7.0, 1.0)),
        (5000, 16384, 1024, Act("silu", True)),
    ],
)
def test_gemm(hopper, rows, outputs, width, act):
    x, weight = hopper.random(rows, width), hopper.random(outputs, width, scale=width**-0.5)
    arguments = (
        x,
        weight,
        hopper.random(outputs) if outputs % 128 else None,
        None,
        act,
        outputs > 5e4,
    )
    hopper.check(hopper.backend.in_proj(*arguments), TORCH.in_proj(*hopper.widen(arguments)))
    assert hopper.launched == {"_hopper_gemm"}
