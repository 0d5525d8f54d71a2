"""A torch device named "pretend", which computes on the CPU but refuses what a GPU would.

Meta tensors have no values, so they stop at the first `if`. These are ordinary tensors of torch's spare backend, whose
memory is the host's: an operator relabels them, runs the CPU's kernel and labels the results back. Autograd, vmap,
`Module.to` and the refusal of `.numpy()` are torch's own. Registering cannot be undone, so it needs its own process.

`counting()` counts the kernels that a GPU would launch, and the times that the host would wait for it.
"""

import ctypes
from functools import partial
from numbers import Number
from types import SimpleNamespace

import numpy as np
import pretend_queue as queue
import torch
from pretend_queue import counting as counting
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from torchcal.ops import backend, machine

NAME = "pretend"
_DLPACK_CPU, _DLPACK_SPARE = 1, 12
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_CPU_SCALARS = {"where", "fill_", "masked_fill_", "index_fill_", "linspace", *_INDEXING}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_ONLY_ALLOCATE = {"empty", "empty_strided", "resize_"}
# They give the host a value, or a shape that depends on values, or check a solver's status there.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "histc"}
_WAITING |= {"unique_consecutive", "_linalg_eigh", "linalg_eig", "_linalg_svd", "linalg_lstsq", "linalg_matrix_exp"}
_MEMORY_QUERIES = {
    "mem_get_info": lambda device: (hardware.free_bytes, hardware.total_bytes),
    "memory_reserved": lambda device: 0,
    "memory_allocated": lambda device: 0,
}
# Tests may change these. A single result that is larger than the free memory does not fit.
hardware = SimpleNamespace(has_float64=True, total_bytes=2**34, free_bytes=2**34)

_to_dlpack = partial(torch._C._to_dlpack)  # so that it is hidden from the watch for code that takes values out
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_generators = {}  # those made for this device, by address
_libraries = []  # a registration lasts as long as its library


def _relabelled(tensor, device_type):
    """The same memory on another device: DLPack's header holds the device after the data's address."""
    capsule = _to_dlpack(tensor.clone() if tensor._is_zerotensor() else tensor)  # those have no memory
    header = (ctypes.c_int32 * 4).from_address(_capsule_pointer(capsule, b"dltensor"))
    header[2:] = device_type, 0
    result = torch._C._from_dlpack(capsule)
    torch._C._set_conj(result, tensor.is_conj())
    torch._C._set_neg(result, tensor.is_neg())
    return result


def _refuse(op, arguments):
    name = op._schema.name.removeprefix("aten::")
    takes_scalars = name in _TAKE_CPU_SCALARS or torch.Tag.pointwise in op.tags
    for formal in op._schema.arguments:
        written = formal.alias_info is not None and formal.alias_info.is_write
        for value in pytree.tree_leaves(arguments.get(formal.name)):
            if isinstance(value, torch._C.Generator) and value._cdata not in _generators:
                raise RuntimeError(f"{op} on the device {NAME} was given a generator of the CPU.")
            if not isinstance(value, Tensor):
                continue
            if name in _PRODUCTS and not (value.is_floating_point() or value.is_complex()):
                raise RuntimeError(f"A GPU has no {op} for {value.dtype}.")
            allowed = (name in _INDEXING and formal.name == "indices") or (takes_scalars and not value.ndim)
            if value.is_cpu and name != "copy_" and (written or not allowed):
                raise RuntimeError(
                    f"Expected all tensors on the device {NAME}, but {formal.name} of {op} is on the CPU."
                )
    if name == "linalg_lstsq" and arguments.get("driver") not in (None, "gels"):
        raise RuntimeError("A GPU has no driver for lstsq but gels.")


def _waits(name, arguments):
    if name == "copy_":  # either way, since the host's memory is not pinned
        return arguments["self"].is_cpu != arguments["src"].is_cpu
    if name in _INDEXING:
        indices = [index for index in arguments["indices"] if index is not None]
        return any(index.is_cpu or index.dtype == torch.bool for index in indices)
    return name in _WAITING or (name == "repeat_interleave" and arguments.get("output_size") is None)


def _require_room(tensor):
    if tensor.dtype in (torch.float64, torch.complex128) and not hardware.has_float64:
        raise TypeError(f"The device {NAME} has no float64.")
    if tensor.nbytes > hardware.free_bytes:
        raise torch.OutOfMemoryError(f"The device {NAME} is out of memory. Tried to allocate {tensor.nbytes} bytes.")


def _tensors(values):
    return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]


def _captured(graph, op, args, kwargs, written):
    """Runs it for its shapes, and leaves its results as rubbish until the graph is replayed."""
    graph.undoing += [partial(_write, tensor, tensor.clone()) for tensor in written if tensor.numel()]
    resized = [tensor for tensor in written if not tensor.numel()]
    result = op(*args, **kwargs)
    made = [tensor.detach() for tensor in _tensors(result)] if not written else []
    graph.undoing += [partial(_write, tensor, torch.full_like(tensor, 7)) for tensor in made + resized]
    args, kwargs = pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))

    def again():
        for tensor, value in zip(made, _tensors(op(*args, **kwargs)), strict=False):
            tensor.copy_(value)

    graph.work.append(again)
    return result


def _write(tensor, values):
    with torch.inference_mode():
        tensor.copy_(values)


def _compute(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    formals = op._schema.arguments
    arguments = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    _refuse(op, arguments)
    is_launch = name not in _ONLY_ALLOCATE and name != "_local_scalar_dense"
    if _waits(name, arguments):
        queue.wait(name)
    if is_launch:
        queue.launch(name)
    if torch.Tag.nondeterministic_seeded in op.tags and arguments.get("generator") is None:
        queue.draw_from_the_default_generator()
    graph = queue.capturing()
    originals = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, list | tuple):
            return type(value)(map(to_host, value))
        if not isinstance(value, Tensor):
            return value
        # An empty output is about to be resized, which borrowed memory cannot be.
        host = value if value.is_cpu else _relabelled(value, _DLPACK_CPU) if value.numel() else _empty_like(value)
        if graph and value.is_cpu:
            host = host.clone()
        originals[id(host)] = value, host
        return host

    def back(value):
        if isinstance(value, list | tuple):
            return type(value)(map(back, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in originals:
            _require_room(value)
            return _relabelled(value, _DLPACK_SPARE)
        original = originals[id(value)][0]
        return original if original.shape == value.shape else _point(original, _relabelled(value, _DLPACK_SPARE))

    # A number in the place of a tensor arrives as a number, and needs another overload.
    if any(isinstance(arguments.get(f.name), Number) and isinstance(f.type, torch.TensorType) for f in formals):
        op = op.overloadpacket
    args = to_host(args)
    kwargs = {key: to_host(value) for key, value in kwargs.items()}
    if not graph:
        return back(op(*args, **kwargs))
    if not is_launch:
        graph.kept.append(result := op(*args, **kwargs))  # native kernels know it only by its address
        return back(result)
    arguments = dict(zip(arguments, [*args, *kwargs.values()], strict=True))
    written = _tensors([arguments.get(f.name) for f in formals if f.alias_info is not None and f.alias_info.is_write])
    return back(_captured(graph, op, args, kwargs, written))


def _empty_like(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _point(tensor, at):
    tensor.data = at
    return tensor


def _register_operators():
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
        if namespace != "aten" or not (has("CPU") or name == "copy_") or has("CompositeImplicitAutograd"):
            continue
        base, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, base), overload or "default")
        # A view touches no memory, so the CPU's kernel serves any device.
        kernel = partial(op.redispatch, _CPU_KERNEL) if op.is_view or base == "set_" else partial(_compute, op)
        library.impl(name, kernel, "PrivateUse1")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        if torch.device(device).type == NAME:
            _generators[generator._cdata] = generator
        return generator


def _run_natively(run, name, job):
    """The CPU's kernels can read this device's pointers. Its interpreter cannot pass over a row, as CUDA's does."""
    if name == "machine_run" and job.chosen:
        chosen = np.ctypeslib.as_array(ctypes.cast(job.chosen, ctypes.POINTER(ctypes.c_int64)), [job.rows])
        chosen = chosen[chosen >= 0]
        job = type(job).from_buffer_copy(job)
        job.chosen = chosen.ctypes.data
        job.rows = len(chosen)
    run(name, job, torch.device("cpu"))


def _launch_natively(run, name, job, device):
    if device.type == NAME:
        queue.launch(name)
    if graph := queue.capturing():
        graph.work.append(partial(_run_natively, run, name, type(job).from_buffer_copy(job)))
    _run_natively(run, name, job)


def _deep_copy(usual, tensor, memo):
    """torch would ask this device for a new storage, and it has no allocator."""
    if tensor.device.type != NAME:
        return usual(tensor, memo)
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))


def register():
    module = backend_registration._DummyBackendModule()
    vars(module).update(_MEMORY_QUERIES, **{name: getattr(queue, name) for name in queue.AS_IN_CUDA})
    backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    _register_operators()
    torch.Generator = _Generator
    usual = Tensor.__deepcopy__
    Tensor.__deepcopy__ = lambda tensor, memo: _deep_copy(usual, tensor, memo)
    backend.has_kernels = lambda device_type: device_type == "cpu" or hardware.has_float64  # as only CUDA has them
    backend.run = partial(_launch_natively, backend.run)
    machine.needs_scratch = lambda device: device.type != "cpu"
