"""What torch's functions do, by the name that `name_of` gives them."""

import torch

from ..core import private

CONVOLUTIONS = frozenset(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))
WEIGHT_LAYERS = CONVOLUTIONS | {"linear"}
MATRIX_PRODUCTS = frozenset({"matmul", "mm", "bmm"})
RECURRENT = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu"})
CELLS = frozenset(f"{name}_cell" for name in RECURRENT)
LAYERS_WITH_WEIGHTS = WEIGHT_LAYERS | RECURRENT | CELLS
QUANTISED_RECURRENT = frozenset({"quantized_lstm", "quantized_gru"})
ATTENTION = "scaled_dot_product_attention"
MULTI_HEAD_ATTENTION = "multi_head_attention_forward"

# These leave the values and their order alone.
RESHAPES = frozenset(
    {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"}
    | {"unsqueeze", "contiguous", "clone"}
)
PERMUTATIONS = frozenset(
    {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"}
)
CASTS = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "detach"}
    | {"data"}
)
JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack"})

# Each element of the result comes from the same element of the operands, once they are broadcast.
ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "pow", "true_divide", "rsub", "__rsub__", "__rdiv__", "__rpow__"}
    | {"neg", "abs", "square", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "erf"}
    | {"sin", "cos", "tanh", "sigmoid", "log_sigmoid", "softplus", "relu", "relu6", "leaky_relu"}
    | {"elu", "selu", "celu", "gelu", "silu", "mish", "hardtanh", "hardsigmoid", "hardswish"}
    | {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "lerp", "addcmul", "addcdiv"}
    | {"where", "masked_fill", "gt", "ge", "lt", "le", "eq", "ne"}
    | {"float", "double", "half", "bfloat16"}
)
REDUCTIONS = frozenset({"sum", "mean", "amax", "amin", "logsumexp"})
POOLS = frozenset(
    f"{adaptive}{kind}_pool{n}d"
    for adaptive in ("", "adaptive_")
    for kind in ("max", "avg")
    for n in (1, 2, 3)
)

# Their integers are sizes or places, which change with the input's shape and mean nothing else.
FACTORIES = frozenset({"zeros", "ones", "empty", "full", "arange", "eye"})
TAKE_SIZES = FACTORIES | frozenset(
    {"view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "narrow"}
    | {"__getitem__", "__setitem__", "new", "new_zeros"}
    | {"new_ones", "new_empty", "new_full", "interpolate", "split"}
)

# These read an operand's shape, dtype or device, but not its values.
METADATA = private.HIDDEN_METADATA | frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype"}
    | {"device", "get_device", "layout", "names", "stride", "storage_offset", "element_size"}
    | {"itemsize", "nbytes", "requires_grad", "grad_fn", "result_type", "__hash__"}
)
IGNORE_FIRST_OPERAND = frozenset(
    {f"{name}_like" for name in ("zeros", "ones", "empty", "full")}
    | {"new", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
)
IGNORE_LATER_OPERANDS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})

_SIZED_BY_SHAPES = ELEMENTWISE | {ATTENTION, "gather", "index_select", "embedding"}
# The shape of the result depends on the values of the first operand.
SHAPED_BY_VALUES = frozenset(
    {"nonzero", "argwhere", "unique", "unique_consecutive", "bincount", "to_sparse"}
)
# In-place functions that change what a tensor is, and not its values.
REBIND = frozenset(
    {"squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "resize_", "set_"}
    | {"resize_as_", "as_strided_", "detach_", "__set__"}
)
# Each is a method that gives what its in-place form writes, if all tensors have one dtype.
POINTWISE = frozenset(
    {"add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv", "masked_fill", "neg", "abs"}
    | {"clamp", "clamp_min", "clamp_max", "relu", "sigmoid", "tanh", "exp", "log", "sqrt"}
)
IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in (
        *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"),
        *("lshift", "rshift"),
    )
)

# Random functions that are not written in terms of uniform and normal draws in capture/inlined.py.
OTHER_RANDOM = private.HIDDEN_RANDOM_FUNCTIONS | frozenset(
    {"randint", "randint_like", "randperm", "random_", "multinomial", "poisson", "binomial"}
    | {"cauchy_", "geometric_", "log_normal_", "fractional_max_pool2d", "fractional_max_pool3d"}
)


def data_operands(name: str, count: int) -> range:
    """The positions of the operands whose values matter."""
    if name in IGNORE_FIRST_OPERAND:
        return range(1, count)
    return range(min(1, count) if name in IGNORE_LATER_OPERANDS else count)


def may_be_sized_by(name: str, dtype: torch.dtype | None, rank: int) -> bool:
    """Whether the values of such an operand could decide the result's shape, as a mask's do."""
    if dtype is None or name in _SIZED_BY_SHAPES:
        return False
    return rank == 0 or not dtype.is_floating_point


def convolution_axis(name: str) -> int:
    """That of the channels, counted from the end."""
    return -1 - int(name[-2])
