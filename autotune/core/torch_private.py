"""The private names of PyTorch that we need. Each has a stand-in that is slower or more cautious, but right.

A name is bound to PyTorch's own function and not wrapped, since warm calls use it and Dynamo must recognise it.
"""

from __future__ import annotations

import contextlib
import operator
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module

_Function = TypeVar("_Function", bound=Callable[..., Any])

missing: list[str] = []
"""The names that this version of PyTorch lacks."""


def _find(name: str, otherwise: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)
        return otherwise


class _Absent:
    """Nothing is an instance of it."""


# Modes. Where they cannot be listed, there seems to be an unknown one, which gets PyTorch's own ops.
dispatch_mode_count = _find("torch._C:_len_torch_dispatch_stack", lambda: 1)
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", lambda: [object()])
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled", lambda: torch.overrides.has_torch_function((0,)))
function_mode_count = _find("torch._C:_len_torch_function_stack", lambda: 1)
function_mode_at = _find("torch._C:_get_function_stack_at", lambda index: None)
without_function_modes = _find("torch._C:DisableTorchFunction", contextlib.nullcontext)
DeviceContext = _find("torch.utils._device:DeviceContext", _Absent)
FakeTensorMode = _find("torch._subclasses.fake_tensor:FakeTensorMode", contextlib.nullcontext)

# Tracers.
is_jit_tracing = _find("torch._C:_is_tracing", torch.jit.is_tracing)
is_fx_tracing = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing", lambda: not torch.compiler.is_compiling())
dynamo_callback = _find(
    "torch._C:_dynamo.eval_frame.get_eval_frame_callback", lambda: True
)  # it would trace a new frame


def constant_when_traced(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import Dynamo. If it is not heeded, a graph breaks."""
    function._dynamo_marked_constant = True
    return function


_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy", None)
_Strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy", None)
_SKIP = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP", None)


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, which would import Dynamo, for code that a compiled function reaches through C++."""
    if not (_set_strategy is None or _Strategy is None or _SKIP is None):
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))  # its own frame, and those that it calls
    return function


def _read_export_flag() -> bool:
    """Dynamo 2.11 takes the public function to be True in any compiled code."""
    return torch.compiler._is_exporting_flag


_has_export_flag = _find("torch.compiler:_is_exporting_flag", None) is not None
is_exporting = _read_export_flag if _has_export_flag else torch.compiler.is_exporting


# torch.compile. Where its tracer cannot be asked, graphs hold our operators.
compile_context = _find("torch._guards:CompileContext.try_get", lambda: None)  # None unless a graph is being compiled
can_ask_dynamo = (Path(torch.__file__).parent / "_dynamo" / "comptime.py").exists()  # importing it takes seconds
_asked = ""


def ask_while_tracing(function: Callable[[Any, Any], str], subject: Callable[..., Any], values: Sequence[Any]) -> str:
    """For code that Dynamo reads: `function(subject, values)` runs once, then and there, and gives a constant.

    It gets the tracer's fake tensors and symbols. `assume_constant_result` alone would run the graph to get real ones.
    """
    from torch._dynamo.comptime import comptime

    comptime(_ask)
    return _autotune_answer()


def _ask(context: Any) -> None:
    def fake(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [fake(each) for each in value]
        return value.node.meta["example_value"] if isinstance(value, torch.fx.Proxy) else value

    global _asked
    function, subject = (context.get_local(name).as_python_constant() for name in ("function", "subject"))
    _asked = function(subject, fake(context.get_local("values").as_proxy()))


@constant_when_traced
def _autotune_answer() -> str:
    """Dynamo keeps each result as a global of the compiled function, under this name."""
    return _asked


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


# Autocast.
@contextlib.contextmanager
def _without_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


without_autocast = _find("torch._C:_DisableAutocast", _without_autocast)
is_any_autocast_enabled = _find(
    "torch._C:_is_any_autocast_enabled", lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
)


# Derivatives.
class _ForwardAD:
    @property
    def _current_level(self) -> int:
        try:
            with forward_ad.dual_level():
                return -1
        except RuntimeError:  # levels do not nest
            return 0


def _has_no_storage(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return True
    return False


def _is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


dual = _ForwardAD() if _find("torch.autograd.forward_ad:_current_level", None) is None else forward_ad
"""Its `_current_level` is -1 unless forward-mode derivatives are being taken."""
is_func_wrapped = _find("torch._C:_functorch.is_functorch_wrapped_tensor", _is_wrapped)
is_batched_gradient = _find("torch._C:_functorch.is_legacy_batchedtensor", _has_no_storage)
is_func_transforming = _find("torch._C:_are_functorch_transforms_active", lambda: False)  # PyTorch then raises
saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: None)
graph_task_id = _find("torch._C:_current_graph_task_id", lambda: 0)  # -1 outside a backward pass
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", None)  # with None, compiled graphs get PyTorch's ops
_set_excluded = _find("torch._C:_SetExcludeDispatchKeyGuard", lambda key, is_excluded: contextlib.nullcontext())
_AUTOGRAD_KEYS = [_find(f"torch._C:DispatchKey.{name}", None) for name in ("AutogradFunctionality", "ADInplaceOrView")]


@contextlib.contextmanager
def as_in_eager() -> Iterator[None]:
    """`torch.no_grad` for an operator's kernel or a dispatch mode, where `torch.enable_grad` would have no effect."""
    if None in _AUTOGRAD_KEYS or torch.is_inference_mode_enabled():
        yield
        return
    with _set_excluded(_AUTOGRAD_KEYS[0], False), _set_excluded(_AUTOGRAD_KEYS[1], False), torch.no_grad():
        yield


# Tensors.
def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


increment_version = _find("torch._C:_increment_version", torch.autograd.graph.increment_version)
version_of = operator.attrgetter("_version") if _find("torch:Tensor._version", None) else lambda tensor: object()
is_alias_of = _find("torch._C:_is_alias_of", _shares_storage)
may_be_view = _find("torch:Tensor._is_view", lambda tensor: True)


# Tensors that compute their values when they are first read. Without these names, none is made.
make_wrapper = _find("torch:Tensor._make_wrapper_subclass", None)
refuse_data_pointer = _find("torch._C:_set_throw_on_mutable_data_ptr", lambda tensor: None)
without_dispatch = _find("torch._C:_DisableTorchDispatch", None)
can_defer = None not in (make_wrapper, without_dispatch) and without_function_modes is not contextlib.nullcontext


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = _find("torch:_foreach_copy_", _copy_each)


def quick_allocator(kind: str) -> Any:
    """Inductor's function of `(shape, strides, dtype)`, which skips the dispatcher; or None."""
    guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
    return getattr(guards, f"_empty_strided_{kind}", None)


# CUDA.
def _keep_card_busy(cycles: int) -> None:
    scratch, end = torch.empty(1 << 26, device="cuda"), time.perf_counter() + cycles / 2e10
    while time.perf_counter() < end:  # each fill takes the card about ten times as long as it takes the host
        scratch.zero_()


spin_card = _find("torch.cuda:_sleep", _keep_card_busy)


# Modules. These names are read in place, and `patch` changes nothing that would need a missing one.
def _has_all(owner: Any, label: str, names: str) -> bool:
    absent = [f"{label}.{name}" for name in names.split() if not hasattr(owner, name)]
    missing.extend(absent)
    return not absent


_HOOKS = "_forward_hooks _forward_pre_hooks _backward_hooks _backward_pre_hooks"
knows_layers = (
    _has_all(Module(), "Module", "_parameters _buffers _modules _forward_hooks _forward_pre_hooks")
    and _has_all(torch.nn.BatchNorm2d, "BatchNorm2d", "_check_input_dim")
    and _has_all(torch.nn.Conv2d, "Conv2d", "_conv_forward")
)
knows_module_calls = _has_all(
    Module(), "Module", f"{_HOOKS} _compiled_call_impl _wrapped_call_impl _call_impl"
) and _has_all(torch.nn.modules.module, "module", " ".join(f"_global{name}" for name in _HOOKS.split()))


# Dynamo. It is imported late, so these names are looked up late.
def before_each_compile(callback: Callable[[], None], skipped: Callable[..., Any]) -> None:
    """Dynamo's own list of callbacks is emptied by `torch.compiler.reset`. `skipped` is left to Python."""
    _find("torch._dynamo.eval_frame:skip_code", lambda code: None)(skipped.__code__)
    if run := _find("torch._dynamo.callback:callback_handler.run_start_callbacks", None):

        def run_ours_too(reason: Any) -> None:
            callback()
            run(reason)

        run.__self__.run_start_callbacks = run_ours_too
