"""What CUDA has and the CPU's operators do not give: autocast, fused cells, and Triton."""

import torch

from tightfit.core.nested import map_leaves
from tightfit.formats import operators
from tightfit.formats.kernels import reference
from tightfit.formats.kernels.cpu import backend as cpu
from tightfit.precision.handlers.lossless import POOLING_BY_INDICES

_LOW_PRECISION = "linear matmul mm bmm addmm conv1d conv2d scaled_dot_product_attention"
_FULL_PRECISION = "layer_norm group_norm cross_entropy_loss mse_loss"
_libraries = []  # a registration lasts as long as its library


def register(count_launch):
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten])
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_LOW_PRECISION, None), (_FULL_PRECISION, torch.float32)):
        for name in names.split():
            aten.impl(name, _autocasting(name, dtype), "AutocastPrivateUse1")
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")

    POOLING_BY_INDICES.add("sim")
    others, fused = operators._kernels, _Fused(count_launch)
    operators._kernels = lambda x: fused if x.device.type == "sim" else others(x)


def _autocasting(name, dtype):
    def cast(value):
        is_eligible = isinstance(value, torch.Tensor) and value.is_floating_point()
        if not is_eligible or value.dtype is torch.float64:
            return value
        return value.to(dtype or torch.get_autocast_dtype("sim"))

    def run(*args, **kwargs):
        with torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            return getattr(torch.ops.aten, name).default(*map(cast, args), **kwargs)

    return run


def _lstm_cell(input_gates, hidden_gates, cell, *biases):
    with torch._C.DisableTorchFunction():
        gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates)
        admit, forget, candidate, emit = gates.chunk(4, 1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        return emit.sigmoid() * cell.tanh(), cell, gates


class _Fused:
    """Stands in for Triton: each of the format kernels is one launch, and takes no scratch."""

    def __init__(self, count_launch):
        self._count_launch = count_launch

    def __getattr__(self, name):
        kernel = getattr(cpu, name, None) or getattr(reference, name)

        def launch(*arguments):
            self._count_launch()
            views = {}  # a kernel works in place if it is given one tensor twice
            kernel(*map_leaves(arguments, lambda x: views.setdefault(id(x), _on_host(x))))

        return launch


def _on_host(value):
    if not isinstance(value, torch.Tensor):
        return value
    memory, host = value.untyped_storage(), torch.device("cpu")
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), host, len(memory))
    view = torch.empty(0, dtype=value.dtype, device=host)
    return view.set_(storage, value.storage_offset(), value.shape, value.stride())
