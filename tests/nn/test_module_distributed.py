"""DDP and FSDP, in two processes that talk over gloo on the loopback interface."""

import copy
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.nn.zoo import build, close, gradients, inputs, loss


def worker(rank, meeting_place):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(meeting_place, 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    torch.manual_seed(0)
    rnn = build("delays", num_layers=2)
    x = inputs(rnn, 6, 4)
    mine = x.chunk(2, dim=1)[rank]
    expected = gradients(loss(rnn(x)) / 2, rnn)

    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(rnn))
    loss(replicated(mine)).backward()
    close(tuple(p.grad for p in replicated.parameters()), expected)

    sharded, mesh = copy.deepcopy(rnn), init_device_mesh("cpu", (2,))
    fully_shard(sharded.l0, mesh=mesh)
    fully_shard(sharded, mesh=mesh)
    loss(sharded(mine)).backward()
    close(tuple(p.grad.full_tensor() for p in sharded.parameters()), expected)
    with torch.no_grad():
        close(sharded.step(mine[0]), rnn.step(mine[0]))

    ghost = fully_shard(build("delays", num_layers=2, device="meta"), mesh=mesh)
    torch.manual_seed(0)
    ghost.to_empty(device="cpu").reset_parameters()
    close([p.full_tensor() for p in ghost.parameters()], list(rnn.parameters()))
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_and_fsdp_give_the_gradients_of_the_whole_batch(tmp_path):
    torch.multiprocessing.spawn(worker, (str(tmp_path / "store"),), nprocs=2)
