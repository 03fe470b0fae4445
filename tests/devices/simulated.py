"""A device that computes on the CPU, but refuses mixed tensors as a GPU does.

It takes torch's one slot for an outside backend, through a private API, so it needs a process of its own.
"""

from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
CPU = torch.device("cpu")
# A GPU takes CPU tensors in these, as it takes a CPU scalar anywhere.
ACCEPTS_CPU_TENSORS = {aten.copy_, aten._to_copy, aten.index, aten.index_put_}

traffic = Counter()  # "uploads" and "reads", which make a real host wait
lacking_dtypes = set()  # MPS lacks float64


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("simulated", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("simulated", 0)


class SimulatedTensor(torch.Tensor):
    """Says that it is on DEVICE, and keeps its values in `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu):
        if on_cpu.dtype in lacking_dtypes:
            raise TypeError(f"This device has no {on_cpu.dtype}")
        layout = on_cpu.shape, on_cpu.stride(), on_cpu.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=on_cpu.dtype, device=DEVICE)
        tensor.on_cpu = on_cpu
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, args, kwargs or {})

    def __deepcopy__(self, memo):
        values = self.detach().clone()
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)

    def tolist(self):
        return self.cpu().tolist()


def unwrapped(value):
    if isinstance(value, SimulatedTensor):
        return value.on_cpu
    return CPU if isinstance(value, torch.device) else value


def compute(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    strays = [tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor) and tensor.dim() > 0]
    if strays and operation.overloadpacket not in ACCEPTS_CPU_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got one on the CPU")
    goes_to_cpu = kwargs.get("device") == CPU
    if goes_to_cpu or operation is aten._local_scalar_dense.default:
        traffic["reads"] += 1
    if operation is aten.copy_.default and args[1].device == CPU:
        traffic["uploads"] += 1
    if operation is aten.convolution_overrideable.default:  # what torch calls on a backend that it does not know
        operation = aten.convolution.default

    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, True):
        result = operation(*tree_map(unwrapped, args), **tree_map(unwrapped, kwargs))
    given = {id(unwrapped(tensor)): tensor for tensor in tensors}  # an operation in place returns its argument

    def wrapped(value):
        if goes_to_cpu or not isinstance(value, torch.Tensor):
            return value
        return given[id(value)] if id(value) in given else SimulatedTensor(value)

    return tree_map(wrapped, result)


def copy_between_devices(source, target, non_blocking=False):
    traffic["uploads" if source.device == CPU else "reads"] += 1
    unwrapped(target).copy_(unwrapped(source))
    return target


def as_kernel(operation):
    return lambda *args, **kwargs: compute(operation, args, kwargs)


# Operations that make a tensor have none to dispatch on.
kernels = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
    kernels.impl(factory, as_kernel(factory), "PrivateUse1")
kernels.impl("_copy_from", copy_between_devices, "PrivateUse1")
without_autocast = torch.library.Library("_", "IMPL")
without_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
