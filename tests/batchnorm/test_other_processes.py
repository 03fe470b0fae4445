"""The library in a program that has its own use for torch."""

import os
import subprocess
import sys

import pytest

LEAVES_TORCH_ALONE = """
import warnings
from torch import nn
from torch.nn.modules import module

def state():
    hooks = {name: repr(value) for name, value in vars(module).items() if name.startswith("_global")}
    return hooks, list(warnings.filters)

before = state()
from bnrepro.batchnorm import insert_batch_norm
insert_batch_norm(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))
assert state() == before
"""

EXAMINED_BY_ONE_OF_TWO = """
import copy, os, pathlib, sys, time
from datetime import timedelta
import torch, torch.distributed as dist
from torch import nn
import bnrepro
from bnrepro.batchnorm import fold_batch_norm, with_population_statistics

rank = int(sys.argv[1])
dist.init_process_group("gloo", pathlib.Path("meeting").resolve().as_uri(), timedelta(seconds=30), 2, rank)
group = dist.new_group()
plain = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
wrapped = nn.parallel.DistributedDataParallel(plain, process_group=group)
if rank == 1:
    time.sleep(300)  # it takes no part, and the test ends it
batches = [(3 + torch.randn(32, 4), torch.randint(3, (32,))) for _ in range(4)]
expected = with_population_statistics(plain, batches, layers="*").state_dict()
for model in (wrapped, nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain), group)):
    found = with_population_statistics(model, batches, layers="*").state_dict()
    assert found.keys() == model.state_dict().keys()
    for ours, theirs in zip(found.values(), expected.values()):
        assert not ours.is_floating_point() or torch.allclose(ours, theirs)
    bnrepro.diagnose(model, batches, batches)
    x = batches[0][0]
    torch.testing.assert_close(fold_batch_norm(model, x)(x), plain.eval()(x))
os._exit(0)
"""


def test_using_the_library_leaves_no_global_hook_or_filter():
    done = subprocess.run([sys.executable, "-c", LEAVES_TORCH_ALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it keeps to the loopback interface by Linux's name for that")
def test_one_process_of_two_can_examine_a_distributed_model():
    command, environment = [sys.executable, "-c", EXAMINED_BY_ONE_OF_TWO], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen([*command, "1"], env=environment) as idle:
        try:
            done = subprocess.run([*command, "0"], env=environment, capture_output=True, text=True, timeout=200)
        finally:
            idle.kill()
    assert done.returncode == 0, done.stderr
