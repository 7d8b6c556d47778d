"""Run under torchrun: DDP and FSDP2 give the gradients of one process on the joined batch."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import kan_kernels as kk
from support import BASES, FORMS, make_layer


def compute_loss(model, x):
    return (model(x) * model(x + 1)).mean()  # two forward passes before one backward


dist.init_process_group("gloo")
for form, basis, backend in itertools.product(
    FORMS, ("sine", "nonuniform_cubic"), ("torch", "triton")
):
    torch.manual_seed(0)
    single_process, x = make_layer(form, basis), torch.randn(2, 4, 5)
    single_process.prune_edges(float(single_process.edge_strengths().median()))
    # Rank 1 starts from a new layer, and receives the knots and the mask by DDP's broadcast.
    replica = (
        copy.deepcopy(single_process) if dist.get_rank() == 0 else FORMS[form](5, 3, BASES[basis])
    )
    replica(x)
    ddp, sharded = DistributedDataParallel(replica), copy.deepcopy(single_process)
    fully_shard(sharded)
    with kk.use_backend("torch"):
        compute_loss(single_process, x).backward()
    with kk.use_backend(backend):
        for model in (ddp, sharded):
            compute_loss(model, x[dist.get_rank()]).backward()
    for expected, copied, shard in zip(
        *(m.parameters() for m in (single_process, ddp, sharded)), strict=True
    ):
        torch.testing.assert_close(copied.grad, expected.grad)
        torch.testing.assert_close(shard.grad.full_tensor(), expected.grad)
    sharded.reset_parameters()
    assert all(p.full_tensor().isfinite().all() for p in sharded.parameters())
print("agreed")
dist.destroy_process_group()
