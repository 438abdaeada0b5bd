"""A stand-in for a CUDA graph that runs on a CPU, and is as strict."""

import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_READ_BACK = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor", "from_numpy"}
_SIZED_BY_DATA = ("aten.nonzero", "aten.masked_select", "aten._unique", "aten.unique", "aten.repeat_interleave.Tensor")


class Tape(TorchDispatchMode):
    """Records each kernel with its very tensors and Python numbers. What a GPU could not capture is a RuntimeError."""

    device_type = "cpu"

    def warm_up(self, work):
        return work()

    def record(self, work):
        self._kernels = kernels = []
        with _NoHostWork(), self:
            result = work()

        @torch.no_grad()
        def replay():
            made = {}

            def current(value):
                return made.get(id(value), value) if isinstance(value, torch.Tensor) else value

            for kernel, arguments, outputs in kernels:
                positional, named = tree_map(current, arguments)
                made.update(zip(map(id, tree_leaves(outputs)), tree_leaves(kernel(*positional, **named)), strict=True))
            result.copy_(current(result))

        return replay, result

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, str(kernel)
        by_mask = name.startswith("aten.index") and any(
            getattr(leaf, "dtype", None) == torch.bool for leaf in tree_leaves(args[1:])
        )
        if by_mask or (name.startswith(_SIZED_BY_DATA) and "output_size" not in kwargs):
            raise RuntimeError(f"the size of {name} depends on the data")
        outputs = kernel(*args, **kwargs)
        self._kernels.append((kernel, (args, kwargs), outputs))
        return outputs


class _NoHostWork(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (name := getattr(function, "__name__", "")) in _READ_BACK | _FROM_PYTHON:
            caller = next(
                frame
                for frame in reversed(traceback.extract_stack()[:-1])
                if not frame.filename.endswith(("overrides.py", "_tensor.py"))
            )
            # These read counters that stay on the host on a GPU too, or take another path there.
            if not any(part in caller.filename for part in ("/fbgemm_gpu/", "/torch/optim/")):
                raise RuntimeError(f"{name} at {caller.filename}:{caller.lineno} needs the host")
        return function(*args, **kwargs or {})
