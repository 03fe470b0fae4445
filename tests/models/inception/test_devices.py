"""Other machines' devices, emulated on the CPU."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import bnrepro
from bnrepro.errors import BadInput, RunFailed
from bnrepro.models.inception import distributed, gradient_check, trainer
from bnrepro.models.inception.backend import Backend, _warn_once, choose_backend, choose_device
from bnrepro.models.inception.network import build_network, move_to_device
from bnrepro.models.inception.settings import InceptionSettings
from bnrepro.runs.execution import Execution
from bnrepro.sweeps import launch, local
from bnrepro.sweeps.grid import Job
from bnrepro.sweeps.plan import Task
from tests.helpers import TINY_INCEPTION

BN_X5 = InceptionSettings(variant="bn-x5", width=0.0625)
CPU, ACCELERATOR = torch.device("cpu"), torch.device("cpu", 0)


def on_the_accelerator(monkeypatch, change):
    """Have `change` apply while the check computes on ACCELERATOR."""
    gradients = gradient_check._gradients

    def emulated(network, images, device):
        with monkeypatch.context() as patch:
            if device.index is not None:
                network, images = change(patch, network, images)
            return gradients(network, images, device)

    monkeypatch.setattr(gradient_check, "_gradients", emulated)


def test_a_kernel_with_a_wrong_backward_pass_is_caught(monkeypatch):
    def shift_the_gradient(patch, network, images):
        def pool(x, *arguments, right=F.avg_pool2d):
            wrong = right(x.roll((1, 1), (2, 3)), *arguments)
            return right(x, *arguments).detach() + (wrong - wrong.detach())

        patch.setattr(F, "avg_pool2d", pool)
        return network, images

    on_the_accelerator(monkeypatch, shift_the_gradient)
    with pytest.raises(RunFailed, match=r"wrong gradients.*--device cpu"):
        gradient_check.check_gradients(BN_X5, ACCELERATOR)


@pytest.mark.parametrize(
    "settings",
    [
        InceptionSettings(variant="bn-x5", init="xavier", seed=51),  # its first batch is 13% off
        InceptionSettings(variant="inception", width=0.0625),
        InceptionSettings(variant="inception-sigmoid", width=0.0625),
    ],
)
def test_other_rounding_is_no_fault(monkeypatch, settings):
    on_the_accelerator(monkeypatch, lambda _, network, images: (copy.deepcopy(network).double(), images.double()))
    gradient_check.check_gradients(settings, ACCELERATOR)


def test_one_batch_that_is_off_is_no_fault(monkeypatch):
    factors = iter([-1, 1])
    on_the_accelerator(monkeypatch, lambda _, network, images: (network, next(factors) * images))
    gradient_check.check_gradients(BN_X5, ACCELERATOR)
    assert not list(factors)


@pytest.mark.parametrize("users_choice", ["tf32", "ieee"])
def test_fp32_is_real_in_training_and_in_the_check_and_the_users_choice_returns(monkeypatch, request, users_choice):
    operations, seen = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), set()
    for operation in operations:
        request.addfinalizer(partial(setattr, operation, "fp32_precision", operation.fp32_precision))
        operation.fp32_precision = users_choice

    def loss(*arguments, right=F.cross_entropy):
        seen.update(operation.fp32_precision for operation in operations)
        return right(*arguments)

    monkeypatch.setattr(F, "cross_entropy", loss)
    gradient_check.check_gradients(BN_X5, ACCELERATOR)
    with choose_backend(Execution(device="cpu", engine="torch", precision="fp32"), BN_X5).applied():
        F.cross_entropy(torch.ones(2), torch.tensor(0))
    assert seen == {"ieee"} and {operation.fp32_precision for operation in operations} == {users_choice}


@pytest.mark.parametrize(
    ("other_process", "has_nccl", "libraries"),
    [
        ("cuda in bf16", True, ["gloo", "gloo", "nccl"]),
        ("cuda in bf16", False, ["gloo", "gloo"]),
        ("cpu in bf16", True, None),  # its GPU is faulty
        ("cuda in fp32", True, None),
    ],
)
def test_processes_take_nccl_only_once_they_agree(monkeypatch, other_process, has_nccl, libraries):
    started = []

    def gather(choices, ours, group):
        choices[:] = [ours, other_process]

    fakes = {
        "is_nccl_available": lambda: has_nccl,
        "init_process_group": lambda name, **_: started.append(name),
        "new_group": lambda backend, **_: started.append(backend),
        "destroy_process_group": lambda: None,
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
        "all_gather_object": gather,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.distributed, name, fake)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    outcome = nullcontext() if libraries else pytest.raises(BadInput, match=f"process 1 on {other_process}")
    with outcome, distributed.joined(Backend(torch.device("cuda", 0), "torch", "bf16", 1, 0)):
        pass
    assert started == (libraries or ["gloo", "gloo"])


@pytest.mark.parametrize("variant", ["inception", "bn-x5", "bn-x5-sigmoid"])
def test_the_rounding_of_bf16_is_no_fault(variant):
    gradient_check.check_gradients(InceptionSettings(variant=variant, width=0.0625, image_size=32), CPU, "bf16")


def test_a_kernel_that_is_wrong_only_in_bf16_is_caught_when_a_run_is_in_bf16(monkeypatch):
    def pool(x, *arguments, right=F.avg_pool2d):
        wrong = right(x.roll((1, 1), (2, 3)) if x.dtype == torch.bfloat16 else x, *arguments)
        return right(x, *arguments).detach() + (wrong - wrong.detach())

    monkeypatch.setattr(F, "avg_pool2d", pool)
    gradient_check.check_gradients(BN_X5, CPU, "fp32")
    with pytest.raises(RunFailed, match=r"in bf16.*--precision fp32"):
        gradient_check.check_gradients(BN_X5, CPU, "bf16")


def test_an_mps_that_cannot_allocate_gives_way_to_the_cpu(monkeypatch, caplog):
    def no_memory(*_, **__):
        raise RuntimeError("MPS backend out of memory")

    _warn_once.cache_clear()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_memory)
    assert choose_device("auto") == CPU and "out of memory" in caplog.text
    with pytest.raises(BadInput, match="cannot use mps"):
        choose_device("mps")


def test_a_run_on_the_cpu_seeds_no_gpu(monkeypatch, photos):
    for module, name in ((torch.cuda, "manual_seed_all"), (torch.cuda, "manual_seed"), (torch.mps, "manual_seed")):
        monkeypatch.setattr(module, name, lambda _: pytest.fail("a GPU was seeded"))
    before = torch.get_rng_state()
    bnrepro.train_inception("inception", steps=2, data=photos, device="cpu", progress=False, **TINY_INCEPTION)
    bnrepro.train_mnist(steps=2, engine="torch", progress=False)
    assert torch.equal(torch.get_rng_state(), before)


def test_without_kernels_torch_trains_unless_the_fused_engine_was_asked_for(monkeypatch):
    monkeypatch.setattr("bnrepro.models.inception.backend.why_kernels_fail", lambda: "no compiler")
    backend = choose_backend(Execution(device="cpu"), BN_X5)
    assert backend.engine == "torch" and "no compiler" in backend.note
    with pytest.raises(BadInput, match="no compiler"):
        choose_backend(Execution(engine="fused"), BN_X5)


def test_the_check_comes_before_a_run_on_any_accelerator(monkeypatch):
    monkeypatch.setattr(trainer, "check_gradients", lambda _, device, precision: pytest.fail(device.type))
    backend = choose_backend(Execution(device="cpu", engine="torch"), BN_X5)
    for kind in ("cuda", "mps"):
        with pytest.raises(pytest.fail.Exception, match=kind):
            trainer.InceptionTrainer(
                BN_X5, type("Images", (), {"train": []}), replace(backend, device=torch.device(kind)), None
            )


def test_no_average_pool_pads_for_itself(monkeypatch):
    paddings, pool = [], F.avg_pool2d
    monkeypatch.setattr(F, "avg_pool2d", lambda *arguments: paddings.append(arguments[3]) or pool(*arguments))
    build_network(BN_X5, 2)(torch.randn(2, 3, 32, 32))
    assert set(paddings) == {0}


def test_nothing_is_channels_last_on_mps(monkeypatch):
    from bnrepro.models.inception import layers, network

    on_mps = layers.layout_for(torch.device("mps"))
    for module in (layers, network):
        monkeypatch.setattr(module, "layout_for", lambda _: on_mps)
    model, contiguous = move_to_device(build_network(BN_X5, 2), CPU), []
    for layer in model.modules():
        if not isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(lambda _, inputs: contiguous.append(inputs[0].is_contiguous()))
    model(torch.randn(2, 3, 64, 64))
    assert len(contiguous) > 100 and all(contiguous)


def test_auto_takes_the_fused_engine_before_mps(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("bnrepro.models.inception.backend.gpu_fault", lambda _: None)
    assert choose_backend(Execution(), BN_X5).engine == "fused"
    assert choose_backend(Execution(), BN_X5.replace(batch_size=8)).device.type == "mps"


@pytest.mark.parametrize("available", [False, True])
def test_a_gpu_that_cannot_compute_gives_way_to_the_cpu(monkeypatch, caplog, available):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    _warn_once.cache_clear()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert choose_device("auto") == CPU and ("no kernel" if available else "driver") in caplog.text
    with pytest.raises(BadInput, match="cannot use cuda"):
        choose_device("cuda")


@pytest.mark.parametrize(("asked", "expected"), [("auto", ["cuda:0", "cuda:1", "cuda:2"]), ("cuda:1", ["cuda:1"])])
def test_a_sweep_has_a_worker_on_each_gpu(monkeypatch, asked, expected):
    given = []

    class Worker:
        def __init__(self, gpu):
            self.gpu, self.connection = gpu, object()

        def give(self, task):
            given.append(task.on_gpu(self.gpu).job.execution.device)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(local, "_Worker", Worker)
    monkeypatch.setattr(local, "_dismiss", lambda _: None)
    monkeypatch.setattr(local, "wait", lambda *_, **__: next(iter(())))  # enough, once the first tasks are given out
    job = Job(InceptionSettings(variant="bn-x5", **TINY_INCEPTION), None, Execution(device=asked))
    tasks = [Task(job, None, Path(name), "cuda:0") for name in "abcdefgh"]
    with pytest.raises(StopIteration):
        launch.Launch(None, slice(None), None).train("grid", tasks, Path(), lambda _: None)
    assert given == expected
