"""DistributedDataParallel in two processes on loopback, against one process. This file is also the worker."""

import sys

import torch
import torch.distributed.nn  # imported later, it would keep the group's threads alive, and they can abort the exit
from torch import distributed

import rnnc

SPEC = "model M { input ids  embedding(7, 3)  bidirectional { lstm(4, use_peepholes = true) }  last  dense(1) }"


def train(wrap, rows):
    torch.manual_seed(0)
    model = rnnc.compile(SPEC)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        ids, lengths = torch.randint(7, (6, 5)), torch.randint(6, (6,))
        optimizer.zero_grad()
        (wrapped(ids[rows], lengths[rows])[0] - 1).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_two_processes_train_as_one(tmp_path):
    from support import torchrun

    torchrun(__file__, tmp_path)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), train(lambda model: model, slice(None)))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.save(train(torch.nn.parallel.DistributedDataParallel, slice(rank, None, 2)), f"{sys.argv[1]}/{rank}.pt")
    distributed.destroy_process_group()
