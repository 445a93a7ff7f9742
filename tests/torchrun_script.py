"""Started alone, this runs itself under torchrun on two ranks. Arguments: a model and a folder."""

import json
import os
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def launch():
    """torchrun would listen on every interface, but shares a store that is there already."""
    from torch.distributed.run import main

    server = socket.create_server(("127.0.0.1", 0))
    host, port = server.getsockname()
    store = dist.TCPStore(
        host, port, None, True, multi_tenant=True, master_listen_fd=server.detach()
    )
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    main(["--nproc-per-node=2", f"--master-addr={host}", f"--master-port={store.port}", *sys.argv])


def work(source, folder):
    import archzoo

    def answer(model):
        return model.generate([[5, 6, 7]], 6)[0].token_ids

    options = {"device": "cpu", "cache_tokens": 64}
    first = archzoo.load(source, pipeline_parallel=2, **options)
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    with archzoo.load(source, tensor_parallel=2, **options) as second:
        answers = [answer(second), answer(first)]
    dist.all_reduce(count := torch.ones(1))
    rank = dist.get_rank()
    dist.destroy_process_group()
    answers.append(answer(first))  # and it is left open
    Path(folder, f"{rank}.json").write_text(json.dumps([answers, count.item()]))


if __name__ == "__main__":
    work(*sys.argv[1:]) if "RANK" in os.environ else launch()
