"""Every name of torch's that starts with an underscore. A new release can break only this file."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])
AnyStandIn = TypeVar("AnyStandIn", bound="StandIn")

CONVOLUTION = nn.modules.conv._ConvNd
DROPOUT = nn.modules.dropout._DropoutNd
ORDINARY_TENSORS = frozenset({Tensor, nn.Parameter, FakeTensor, type(None)})
# Where the functions that a TorchFunctionMode is handed can be found by name.
FUNCTION_SPACES = {
    "functional": nn.functional,
    "torch": torch,
    "Tensor": Tensor,
    "special": torch._C._special,  # type: ignore[attr-defined]
    "linalg": torch._C._linalg,  # type: ignore[attr-defined]
    "fft": torch._C._fft,  # type: ignore[attr-defined]
    "nn": torch._C._nn,
    "builtin": torch._C._VariableFunctions,
}
OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
HIDDEN_RANDOM_FUNCTIONS = frozenset({"_standard_gamma", "_sample_dirichlet"})
# Their second result, the lengths, does not depend on the values of the first.
PACKING_FUNCTIONS = frozenset({"_pack_padded_sequence", "_pad_packed_sequence"})
HIDDEN_METADATA = frozenset({"_version", "_base", "_is_view", "_cdata", "_backward_hooks"})
ARGUMENT_CHECK = "_is_all_true"

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_jit_tracing = torch._C._is_tracing


# Modules


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike `children()`, it lists a module as often as it is registered."""
    return module._modules


def parameters_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._parameters


def buffers_of(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def is_quantised(module: nn.Module) -> bool:
    return hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")


def hooks_of(module: nn.Module) -> list[Mapping[int, Any]]:
    forward = [module._forward_hooks, module._forward_pre_hooks]
    return [*forward, module._backward_hooks, module._backward_pre_hooks]


def has_hooks(module: nn.Module) -> bool:
    return any([len(hooks) > 0 for hooks in hooks_of(module)])  # a list, for dynamo


GLOBAL_HOOKS = (
    _module._global_forward_hooks,
    _module._global_forward_pre_hooks,
    _module._global_backward_hooks,
    _module._global_backward_pre_hooks,
)


_OWN_HOOK = -1  # torch numbers hooks from zero


class StandIn(nn.Module):
    """Shares another module's tables, so that torch's own walks over it see that module's."""

    _module: Any

    def _share_tables(self) -> None:
        names = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
        vars(self).update({name: vars(self._module)[name] for name in names})

    def _follow_tables(self) -> None:
        if self._modules is not self._module._modules:  # a Sequential makes a new one on `del`
            self._share_tables()

    def __getstate__(self) -> dict[str, Any]:
        hooks = self._load_state_dict_post_hooks.copy()
        hooks.pop(_OWN_HOOK, None)
        return {**vars(self), "_compiled_call_impl": None, "_load_state_dict_post_hooks": hooks}

    def _get_name(self) -> str:
        return type(self).__name__

    def _apply(self: AnyStandIn, *args: Any, **kwargs: Any) -> AnyStandIn:
        self._module._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._module._load_from_state_dict(*args, **kwargs)
        self._load_state_dict_post_hooks[_OWN_HOOK] = _run_load_hooks

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise TypeError(
            f"DataParallel cannot copy a {type(self).__name__} to other devices; use "
            "DistributedDataParallel, or mcdrop.predict_dataset under torchrun"
        )


def unwrapped(module: nn.Module) -> nn.Module:
    return module._module if isinstance(module, StandIn) else module


def modules_of(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, and those that one of them stands in for."""
    return [own for one in root.modules() for own in dict.fromkeys([one, unwrapped(one)])]


def _run_load_hooks(stand_in: StandIn, incompatible_keys: Any) -> None:
    for hook in stand_in._module._load_state_dict_post_hooks.values():
        hook(stand_in._module, incompatible_keys)


# Tensors and operators


def storage_of(tensor: Tensor) -> object:
    """An object that all views of the same memory share, for as long as one of them lives."""
    try:
        return tensor.untyped_storage()
    except NotImplementedError:  # it is sparse, say, or a transform's wrapper
        is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        return storage_of(torch._C._functorch.get_unwrapped(tensor)) if is_wrapper else tensor


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, as far as autograd knows, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_custom_gradient(tensor: Tensor) -> bool:
    """Whether an `autograd.Function` made it."""
    return isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether its class decides what its values are, as a quantised or a sharded weight does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_foreign_operator(function: Any) -> bool:
    """Whether it is one of `torch.ops` outside aten: an extension's, or a quantised layer's."""
    return isinstance(function, OPERATORS) and not str(function).startswith("aten.")


def is_quantised_linear(function: Any) -> bool:
    return isinstance(function, OPERATORS) and str(function).startswith("quantized.linear")


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that one of `torch.ops` may write to."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, operator.overloads()[0])
    arguments = enumerate(operator._schema.arguments)
    return [(i, one.name) for i, one in arguments if one.alias_info and one.alias_info.is_write]


def without_dispatch_to_modes(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of `nn.functional` that a mode sees from the inside."""
    checks = [name for name in function.__globals__ if name.startswith("has_torch_function")]
    space = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    return types.FunctionType(function.__code__, space, argdefs=function.__defaults__)


# Transforms and tracers


def register_container(
    kind: type, flatten: Callable[[Any], tuple[list[Any], Any]], unflatten: Callable[..., Any]
) -> None:
    """Lets `tree_map_only`, vmap and export take the class apart and put it together."""

    def with_keys(value: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(value)
        return [(_pytree.SequenceKey(i), leaf) for i, leaf in enumerate(leaves)], context

    name = f"{kind.__module__}.{kind.__name__}"
    _pytree.register_pytree_node(
        kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys
    )


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, or forward-mode differentiation, is under way."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_faking() -> bool:
    """Whether tensors have shapes but no values, as while torch compiles or exports."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_traced() -> bool:
    """Whether torch is writing down the operators that run, so that each must be one it knows."""
    return bool(is_jit_tracing() or (torch._C._len_torch_dispatch_stack() and _has_tracing_mode()))


def _has_tracing_mode() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return is_faking() or torch._C._get_dispatch_mode(keys.PROXY) is not None


def example_size(size: Any) -> int:
    """A symbolic size's value in the example at hand, without tying the program to that value."""
    hint = size if type(size) is int else size.node.hint
    return 2 if hint is None else int(hint)


def are_always_equal(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    if not is_faking():
        return sizes == others
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return statically_known_true(sym_eq(sizes, others))


def with_sizes_left_free() -> contextlib.AbstractContextManager[Any]:
    """What is asked of symbolic sizes in here puts no condition on the program's input."""
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Keeps operators out of the program that is being exported, and changes of autograd's mode."""
    from torch.fx.experimental import proxy_tensor

    with (
        proxy_tensor.disable_proxy_modes_tracing(),
        proxy_tensor._temp_remove_pre_dispatch_torch_function_mode(),
    ):
        yield


def without_python_kernels() -> contextlib.AbstractContextManager[Any]:
    """The ONNX exporter's for recurrent layers would tie later calls to the sizes of this one."""
    return torch._C._DisablePythonDispatcher()


def without_transforms(function: Callable[..., Any], *operands: Any) -> Any:
    """Puts the operators that a function's vmap comes to into the program, and not the vmap."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with untraced():
        operators = make_fx(function)(*operands)
    return operators(*operands)


def traced_loop(
    goes_on: Callable[[Sequence[Tensor]], Tensor],
    step: Callable[[Sequence[Tensor], Sequence[Any]], list[Tensor]],
    state: Sequence[Tensor],
    fixed: Sequence[Any],
) -> Sequence[Tensor]:
    """`torch.while_loop`, without the pass through dynamo that only simple functions survive."""
    count = len(state)
    return torch.ops.higher_order.while_loop(  # type: ignore[no-any-return]
        lambda *values: goes_on(values[:count]),
        lambda *values: tuple(step(values[:count], values[count:])),
        tuple(state),
        tuple(fixed),
    )


@contextlib.contextmanager
def faking_any_tensor() -> Iterator[None]:
    """Lets real tensors meet fake ones, as those that a module holds outside its tables do."""
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    before, mode.allow_non_fake_inputs = mode.allow_non_fake_inputs, True
    try:
        yield
    finally:
        mode.allow_non_fake_inputs = before


@contextlib.contextmanager
def as_outside_operators() -> Iterator[None]:
    """Inside an operator the dispatcher has autograd, vmap and view tracking off. Turns them on."""
    keys = torch._C.DispatchKey
    wanted = [keys.Conjugate, keys.Negative, keys.ZeroTensor]
    wanted += [key for name, key in keys.__members__.items() if name.startswith("FuncTorch")]
    if not torch.is_inference_mode_enabled():
        wanted += [keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView]
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in wanted:
        excluded = excluded.remove(key)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


# torch.compile


def at_trace_time(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@at_trace_time
def is_exporting() -> bool:
    """In torch 2.11, dynamo takes `torch.compiler.is_exporting()` for true when it compiles too."""
    return bool(torch.compiler._is_exporting_flag)


@at_trace_time
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def may_be_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def is_under_dynamo() -> bool:
    """Whether dynamo would try to compile each Python function that is called from here."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)


def pending_changes() -> set[int | str]:
    """While dynamo traces: the ids of objects, and the names of globals, that the code has changed.

    Dynamo makes those changes only after its graph has run, so no operator would see them.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = {key: one for key, one in effects.id_to_variable.items() if effects.is_modified(one)}
    return {getattr(one.source, "global_name", None) or key for key, one in changed.items()} | set(
        changed
    )


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def compiled_module_of(module: nn.Module) -> nn.Module:
    """What `torch.compile` wrapped, or else the module itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def without_compiled_parts(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


class _EagerInSomeThreads:
    """Takes the place of dynamo's stance, which is one for the whole process."""

    def __init__(self, usual: Any) -> None:
        self.usual, self.threads = usual, list[int]()

    def __getattr__(self, name: str) -> Any:
        if name == "stance" and threading.get_ident() in self.threads:
            return "force_eager"
        return getattr(self.usual, name)


_stance_lock = threading.Lock()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """In this thread, compiled modules and functions run their Python."""
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        yield
        return
    with _stance_lock:
        if not isinstance(frames._stance, _EagerInSomeThreads):
            frames._stance = _EagerInSomeThreads(frames._stance)
        stance = frames._stance
        stance.threads.append(threading.get_ident())
    callback = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        yield
    finally:
        with _stance_lock:
            stance.threads.remove(threading.get_ident())
            if not stance.threads and frames._stance is stance:
                frames._stance = stance.usual
        torch._C._dynamo.eval_frame.set_eval_frame(callback)


# What a call to the kernels asks of torch


def version_of(tensor: Tensor) -> int:
    """It grows with each in-place change that autograd sees."""
    return tensor._version


def current_cuda_stream(device_index: int) -> int:
    """Its address, without the Stream object that takes most of the public function's time."""
    return torch._C._cuda_getCurrentRawStream(device_index)
