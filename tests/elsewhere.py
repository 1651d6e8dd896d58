"""A stand-in for a GPU. It computes on the CPU, but refuses what CUDA refuses: ``numpy()``, and mixing devices."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("elsewhere")
DEVICE = torch.device("elsewhere", 0)
aten = torch.ops.aten
COPIES = {aten.copy_, aten._to_copy, aten._copy_from}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.held.detach().numpy().copy()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(DEVICE)

    def __getitem__(self, index):
        return super().__getitem__(without_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(without_lists(index), value if torch.is_tensor(value) else self.new_tensor(value))

    def tolist(self):
        return self.held.tolist()

    def __repr__(self):
        return f"Elsewhere({self.held})"

    def __deepcopy__(self, memo):
        copy = Elsewhere(self.held.detach().clone()).requires_grad_(self.requires_grad)
        memo[id(self)] = copy = (
            torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy
        )
        return copy

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return run(function, arguments, options or {})


def without_lists(index):
    if isinstance(index, tuple):
        return tuple(map(without_lists, index))
    return torch.as_tensor(index) if isinstance(index, list | np.ndarray) else index


def run(function, arguments, options):
    name = function.overloadpacket
    checked = [arguments[0], *arguments[2:]] if name in INDEXING else [arguments, options]
    if name not in COPIES and any(type(t) is torch.Tensor and t.dim() for t in tree_leaves(checked)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function}")
    if name in (aten.mm, aten.bmm, aten.mv) and not arguments[0].is_floating_point():
        raise RuntimeError("CUDA multiplies no matrices of integers")
    owners = {id(t.held): t for t in tree_leaves([arguments, options]) if isinstance(t, Elsewhere)}
    stays = torch.device(options.get("device") or DEVICE).type == DEVICE.type
    plain, options = tree_map(lambda t: t.held if isinstance(t, Elsewhere) else t, (arguments, options))
    result = function(*plain, **options | ({"device": "cpu"} if "device" in options else {}))

    def wrapped(t):
        if not (isinstance(t, torch.Tensor) and stays) or (name is aten.copy_ and id(t) not in owners):
            return t
        owner = owners.get(id(t))
        if owner is not None and (owner.shape, owner.stride()) != (t.shape, t.stride()):
            with torch.utils._mode_utils.no_dispatch():
                owner.as_strided_(t.shape, t.stride(), t.storage_offset())
        return Elsewhere(t) if owner is None else owner

    return tree_map(wrapped, result)


library = torch.library.Library("_", "IMPL")
library.fallback(lambda function, *arguments, **options: run(function, arguments, options), "PrivateUse1")


def made_on_the_cpu(factory):
    return lambda *arguments, device=None, **options: factory(*arguments, **options).to(device)


for name in ("tensor", "as_tensor", "arange", "eye", "linspace", "triu_indices", "tril_indices", "randperm"):
    setattr(torch, name, made_on_the_cpu(getattr(torch, name)))
torch.nn.functional.one_hot = lambda x, n: (x[..., None] == torch.arange(n, device=x.device)).long()
torch.elsewhere.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.__future__.set_swap_module_params_on_conversion(True)  # setting ``data`` would leave ``held`` behind
