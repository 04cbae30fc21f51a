"""What is known of each of torch's operators: from its schema, and from the tables here.

This is for the *tape* of `budget/runtime/`, which records a forward's operators and runs single
ones again. It must know which give the same bits each time, and what may be saved in fewer bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cudnn

from tightfit.core.nested import tensors_of
from tightfit.core.torch_private.autocast import with_its_autocast
from tightfit.core.torch_private.operators import is_a_custom_op, schema_of
from tightfit.core.views import UNDECLARED_VIEWS, is_plain
from tightfit.replay.generators import default_generator_of
from tightfit.replay.kernel_settings import current_settings, thread_settings

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OWN_KERNELS = ("aten", "tightfit")  # any other may have side effects, or read Python's state
_NEW_MEMORY = _names("resize_ resize_as_")
# They leave memory unwritten, or give other bits each time.
_NOT_REPEATABLE = _names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _efficientzerotensor
    _cudnn_rnn miopen_rnn _ctc_loss _cudnn_ctc_loss _embedding_bag
    rrelu_with_noise rrelu_with_noise_ batch_norm_update_stats batch_norm_gather_stats
    batch_norm_gather_stats_with_counts
""")
# Threads add to or write one element in no fixed order, so the bits may differ from run to run.
# Torch has a tag for this, but none of its operators carries it.
_ATOMIC = _names("""
    index_add index_reduce scatter_add scatter_reduce put
    index_put _index_put_impl _unsafe_index_put _unsafe_masked_index_put_accumulate
""")
_UNORDERED_ON_ACCELERATORS = _names("""
    scatter index_copy cumsum cumprod logcumsumexp histc bincount median nanmedian kthvalue
    max_unpool2d max_unpool3d nll_loss2d_forward segment_reduce
""")
_OVERWRITING = _names("copy_ fill_ zero_ bernoulli_ uniform_ normal_ exponential_ random_")
# Whether these run depends on sizes, layouts and autocast's cache, in what is otherwise one step.
_COPIES = _names("clone _to_copy")
# How models apply or convert a padding mask. A batch with no padding may skip them.
_MASKING = _names("add add_ mul mul_ where masked_fill masked_fill_ constant_pad_nd")
_BATCH_NORMS = _names("native_batch_norm cudnn_batch_norm miopen_batch_norm")
# oneDNN's LSTM. It makes the workspace that its backward reads only while gradients are on.
_FUSED_LSTM = "mkldnn_rnn_layer"
# None of torch's global switches changes their kernels. Nor a pointwise one's, except GELU's.
_IGNORING_SETTINGS = _COPIES | _names("cat native_layer_norm native_batch_norm _softmax")

# Their backward reads the shape of the first argument, and not its values.
_SHAPE_READERS = _names("""
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
""")
# Under a dispatch mode, torch computes a few functions by other formulas. Those call these.
_IN_OTHER_FORMULAS = _names("_linalg_svd _linalg_eigh nll_loss_forward nll_loss2d_forward gather")
_READING_A_PART = _names("index index_select embedding gather take masked_select")
_RELUS = _names("relu relu_")

_ATTENTIONS = _names("""
    _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
""")
# Of each matrix product: the position of its right factor.
_RIGHT_FACTORS = {
    **dict.fromkeys(_names("mm bmm _grouped_mm _scaled_mm _int_mm"), 1),
    **dict.fromkeys(_names("addmm baddbmm"), 2),
}
# Its time for each multiplication, over a plain product's. Matrix units do not speed up a softmax.
_ATTENTION_IN_16_BITS = 4
# The arguments that may be saved as lossy copies, because the backward changes smoothly with them.
_LOSSY_INPUTS = {
    **dict.fromkeys(_names("native_layer_norm native_group_norm gelu silu mish pow"), (0,)),
    **dict.fromkeys(_BATCH_NORMS | {"_fused_rms_norm"}, (0,)),
    **dict.fromkeys(_names("convolution mm bmm mul"), (0, 1)),
    **dict.fromkeys(_names("addmm baddbmm"), (1, 2)),
    # Only the values. The backward subtracts an exact log-sum-exp from the product of queries and
    # keys, and exponentiates that, which would magnify an error in either.
    **dict.fromkeys(_ATTENTIONS, (2,)),
}
_LOSSY_OUTPUT = _names("tanh sigmoid") | _ATTENTIONS
# What may run again on lossy copies. Nothing here makes a decision, or divides by its input.
_SMOOTH = _BATCH_NORMS | _COPIES | _RELUS | _names("""
    convolution mm addmm bmm baddbmm add add_ sub sub_ mul mul_ neg cat stack constant_pad_nd
    native_layer_norm native_group_norm _fused_rms_norm gelu silu silu_ mish tanh sigmoid pow
    avg_pool2d upsample_nearest2d upsample_bilinear2d roll native_dropout
""")  # fmt: skip
# Statistics, and values whose distance from 0 or 1 a later logarithm may magnify. So the result of
# tanh or sigmoid may be lossy for its own backward, but is never the start of a recomputation.
_NEVER_PACKED_LOSSILY = _names("""
    mean sum var std var_mean std_mean logsumexp _log_softmax log log_sigmoid_forward sqrt rsqrt
    reciprocal linalg_vector_norm amax amin max min tanh sigmoid
""")


class Operator:
    """One overload of one operator."""

    def __init__(self, overload: Any):
        schema = schema_of(overload)
        self.overload, self.name, self.call = overload, schema.name, schema.call
        space, _, rest = schema.name.partition("::")
        self.short_name = name = rest.partition(".")[0] if space == "aten" else schema.name
        if name == "_grouped_mm":
            self.call = functools.partial(_with_zeros_past_the_groups, schema.call)
        tags = getattr(overload, "tags", ())
        is_inplace_view = torch.Tag.inplace_view in tags and name not in _NEW_MEMORY
        self.only_changes_shape = only_changes_shape = is_inplace_view or name == "set_"
        self.comes_and_goes = only_changes_shape or name in _COPIES
        self._arguments, self._may_autocast_within = schema.arguments, schema.may_autocast_within
        self.written = [] if only_changes_shape else schema.written
        self.is_view = schema.returns_views or name in UNDECLARED_VIEWS
        self.is_ignored = self.is_view or space == "profiler"  # it makes and changes no memory
        self.is_detach = name == "detach"
        self.is_copy = name in _COPIES
        self.may_apply_a_mask = name in _MASKING
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.is_torchs = space in _OWN_KERNELS
        self.makes_a_dropout_mask = name in ("bernoulli", "bernoulli_")
        self.is_batch_norm = name in _BATCH_NORMS
        self.overwrites = name in _OVERWRITING
        self.is_repeatable = (
            self.is_torchs
            and self.written in ([], [0])
            and not only_changes_shape
            and not name.startswith("_foreach")
            and name not in _NOT_REPEATABLE | _NEW_MEMORY
            and name.rstrip("_") not in _ATOMIC
            and torch.Tag.nondeterministic_bitwise not in tags
        )
        self.communicates = "c10d" in space
        # It declares no write and no draw. The state of a `custom_op` is left to a checkpoint,
        # which can rewind that.
        self.is_a_librarys_function = (
            not (self.is_torchs or self.communicates or space == "higher_order")
            and not (self.written or self.is_random or torch.Tag.nondeterministic_bitwise in tags)
            and not is_a_custom_op(overload)
        )
        # A gradient penalty runs backward kernels in the forward. Those of convolutions, attention,
        # pooling and embeddings add with atomics.
        gathers_gradients = "backward" in name and torch.Tag.pointwise not in tags
        self._is_unordered = gathers_gradients or name.rstrip("_") in _UNORDERED_ON_ACCELERATORS
        self.is_attention = name in _ATTENTIONS
        # Its later outputs have unwritten parts: padding, unused seeds, or a workspace's.
        self.leaves_gaps = self.is_attention or name == _FUSED_LSTM
        is_pointwise = torch.Tag.pointwise in tags and not name.startswith("gelu")
        ignores_settings = is_pointwise or name in _IGNORING_SETTINGS
        self.read_settings = thread_settings if ignores_settings else current_settings
        self.may_be_in_another_formula = name in _IN_OTHER_FORMULAS
        self.reads_a_part = name in _READING_A_PART  # of its first argument
        self.is_relu = name in _RELUS
        self.may_read_shape_only = name in _SHAPE_READERS or name == "convolution"
        self.has_lossy_output = name in _LOSSY_OUTPUT
        self.may_pack_lossily = name not in _NEVER_PACKED_LOSSILY
        self._lossy_inputs: tuple[int, ...] = _LOSSY_INPUTS.get(name, ())

    def __repr__(self) -> str:
        return self.name

    def call_again(self) -> Callable[..., Any]:
        """The function that repeats, in the backward, a call that is made now."""
        if self.short_name == _FUSED_LSTM and torch.is_grad_enabled():
            return torch.enable_grad()(self.call)
        return with_its_autocast(self.overload) if self._may_autocast_within else self.call

    def argument(self, position: int, args: Arguments, kwargs: Keywords) -> Any:
        return args[position] if position < len(args) else kwargs.get(self._arguments[position])

    def named(self, name: str, args: Arguments, kwargs: Keywords) -> Any:
        """None if the call leaves that argument out, or the operator has none."""
        names = self._arguments
        return self.argument(names.index(name), args, kwargs) if name in names else None

    def written_tensors(self, args: Arguments, kwargs: Keywords) -> list[Tensor]:
        return tensors_of([self.argument(position, args, kwargs) for position in self.written])

    def draws(self, args: Arguments, kwargs: Keywords) -> bool:
        """Attention counts as random, but draws only for its dropout."""
        if self.is_attention:
            return bool(self.named("dropout_p", args, kwargs))
        return self.is_random

    def generator(self, args: Arguments, kwargs: Keywords, inputs: list[Tensor]) -> Any:
        """The generator that this call draws from."""
        given = self.named("generator", args, kwargs)
        device = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        return given or default_generator_of(device)

    def can_repeat(self, args: Arguments, inputs: list[Tensor]) -> bool:
        """Whether this call gives the same bits when it runs again."""
        return all(map(is_plain, inputs)) and self.repeats_on_plain(args, inputs)

    def repeats_on_plain(self, args: Arguments, inputs: list[Tensor]) -> bool:
        """The same, for inputs that are known to be plain."""
        if not self.is_repeatable:
            return False
        is_unordered = self._is_unordered
        if self.short_name == "convolution":  # a transposed one runs cuDNN's backward kernels
            is_fixed = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
            is_unordered = args[6] and not is_fixed
        return not is_unordered or all(tensor.is_cpu for tensor in inputs)

    def reads_shape_only(self, args: Arguments) -> bool:
        """Whether the backward ignores the values of the first argument."""
        if self.short_name == "convolution":  # only a weight's gradient needs them
            return not any(tensor.requires_grad for tensor in tensors_of(args[1:3]))
        return self.may_read_shape_only

    def lossy_inputs(self, args: Arguments) -> list[Tensor]:
        if not self._lossy_inputs or self._is_steep_power(args):
            return []
        return tensors_of([args[position] for position in self._lossy_inputs])

    def is_smooth(self, args: Arguments) -> bool:
        return self.short_name in _SMOOTH and not self._is_steep_power(args)

    def _is_steep_power(self, args: Arguments) -> bool:
        is_power = self.short_name == "pow"
        return is_power and (isinstance(args[1], Tensor) or args[1] not in (2, 3, 4))

    def multiplications(self, args: Arguments, output: Tensor) -> int:
        """Counted only for products, whose time does not follow from the bytes that they touch."""
        name = self.short_name
        if self.is_a_librarys_function:  # most are products, of quantised weights or for attention
            first = next(iter(tensors_of(args)), output)
            return output.numel() * (first.shape[-1] if first.dim() else 1)
        if name in _RIGHT_FACTORS:
            return output.numel() * int(args[_RIGHT_FACTORS[name]].shape[-2])
        if name == "convolution":
            is_transposed = args[6]
            return int((args[0] if is_transposed else output).numel() * args[1].shape[1:].numel())
        if not self.is_attention:
            return 0
        slowdown = _ATTENTION_IN_16_BITS if output.itemsize == 2 else 1
        return slowdown * 2 * output.numel() * int(args[1].shape[-2])


def _with_zeros_past_the_groups(
    product: Callable[..., Tensor],
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Torch leaves the padding after the last expert's tokens unwritten, and so unrepeatable."""
    result = product(left, right, offs, *args, **kwargs)
    if offs is None or left.dim() == right.dim():
        return result
    tokens = result if left.dim() == 2 else result.t()
    tokens.masked_fill_(torch.arange(len(tokens), device=offs.device)[:, None] >= offs[-1:], 0)
    return result


_known: dict[int, Operator] = {}


def operator_of(overload: Any) -> Operator:
    # By identity, since an overload's own hash runs in Python.
    operator = _known.get(id(overload))
    if operator is None:
        operator = _known[id(overload)] = Operator(overload)
    return operator


def outputs_of(result: Any) -> list[Tensor]:
    return [result] if type(result) is Tensor else tensors_of((result,))


def makes_a_node(args: Arguments) -> bool:
    """Whether autograd records this call of a differentiable operator."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_of(args))
