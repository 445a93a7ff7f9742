"""Making process groups."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from archzoo.distributed import connect


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch that was built with NCCL")
def test_nccl_waits_for_a_slow_rank(monkeypatch):
    class Backend:
        Options = dist.ProcessGroupNCCL.Options

        def __init__(self, store, rank, size, options):
            self.rank, self.size, self.options = lambda: rank, lambda: size, options

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend)
    group = connect.nccl(connect.GroupAddress(dist.HashStore(), "tensor", 0, 2), RuntimeError)
    assert group._backend.options._timeout > timedelta(days=7)


@pytest.mark.gpu
def test_nccl_takes_that_timeout():
    group = connect.nccl(connect.GroupAddress(dist.HashStore(), "tensor", 0, 1), RuntimeError)
    try:
        assert group._backend.options._timeout > timedelta(days=7)
        assert group.all_reduce(torch.ones(1, device="cuda")).item() == 1
    finally:
        group.close()
