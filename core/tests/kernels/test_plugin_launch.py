"""`launch` asks for dependent launch only on a GPU that has it."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from archzoo.layers import launch


@pytest.mark.parametrize(
    ("capability", "pdl"), [(None, False), ((8, 9), False), ((9, 0), True), ((12, 0), True)]
)
def test_the_kernel_and_its_launch_agree(capability, pdl, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", {"its device": capability}.get)
    x, run = SimpleNamespace(is_cuda=capability is not None, device="its device"), Mock()
    launch({(2, 3): run}, (2, 3), x, 7, BLOCK=16)
    run.assert_called_once_with(x, 7, BLOCK=16, PDL=pdl, launch_pdl=pdl)
