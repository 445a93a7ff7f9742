import pytest
import torch

from archzoo.kernels.reference.backend import TorchBackend


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("rows", [1, 7, 65])
def test_a_weight_stored_by_columns_gives_the_same_product(monkeypatch, threads, rows):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(s, generator=generator) for s in [(rows, 200), (402, 200), 402])
    y = TorchBackend().in_proj(x, weight.T.contiguous().T, bias)
    assert y.is_contiguous()
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T + bias, atol=1e-4, rtol=0)
