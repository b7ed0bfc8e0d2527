"""The private names of PyTorch that we need. Each has a stand-in that is slower or more cautious, but right.

A name is bound to PyTorch's own function and not wrapped, since warm calls use it and Dynamo must recognise it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pkgutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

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


@contextlib.contextmanager
def sparing_dynamo() -> Iterator[None]:
    """Many operators import Dynamo when they first run on meta tensors, only to disable it. That takes seconds.

    Their wrapper first looks for a disabled function that it has kept. Until something else has imported Dynamo, it is
    given the plain one, and keeps nothing. If it no longer looks there, Dynamo is imported as before.
    """
    wrappers = getattr(sys.modules.get("torch._compile"), "__dict__", {})

    def look_up(owner: Any, name: str, *default: Any) -> Any:
        if "torch._dynamo" in sys.modules:
            wrappers.pop("getattr", None)
        elif name == "__dynamo_disable":
            return owner
        return getattr(owner, name, *default)

    if "torch._dynamo" not in sys.modules:
        wrappers["getattr"] = look_up
    try:
        yield
    finally:
        wrappers.pop("getattr", None)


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


class Guard(NamedTuple):
    """One of the conditions under which a compiled graph serves."""

    subjects: tuple[str, ...]  # Python expressions; two if it checks that they give one object
    check: str  # two guards with the same check of the same thing are alike
    own: Any  # Dynamo's

    @property
    def is_on_type(self) -> bool:
        return self.check == "TYPE_MATCH"

    @property
    def is_on_identity(self) -> bool:
        """Whether it asks only which object its subject is, or of what type, and nothing of what that holds."""
        return self.is_on_type or self.check in ("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "is")


def _described(guard: Any) -> Guard:
    kind, options = guard.create_fn_name(), getattr(guard.create_fn, "keywords", None)
    if kind == "CLOSURE_MATCH":
        return Guard((f"{guard.name}.__code__",), "ID_MATCH", guard)
    if kind == "DUPLICATE_INPUT":
        return Guard((guard.name, guard.create_fn.keywords["source_b"].name), "is", guard)
    is_plain = all(type(each) in (str, bool) for each in (options or {}).values())
    return Guard((guard.name,), f"{kind}{(options or '') if is_plain else id(guard)}", guard)


def drop_guards(choose: Callable[[Sequence[Guard], Mapping[str, Any]], Iterable[Guard]]) -> None:
    """When Dynamo has finished the graph that it is tracing, it forgets the guards that `choose` gives.

    In a version that keeps its guards in another way, they all stay.
    """

    def drop(_: torch.fx.GraphModule) -> None:
        with contextlib.suppress(AttributeError, KeyError, TypeError):
            scope = {"G": output.global_scope, "L": output.local_scope}
            for guard in list(choose([_described(each) for each in output.guards], scope)):
                output.guards.inner.discard(guard.own)

    with contextlib.suppress(AttributeError):
        output = _find("torch._dynamo.symbolic_convert:InstructionTranslator", None).current_tx().output
        if not any(getattr(each, "__code__", None) is drop.__code__ for each in output.register_finalizer_fns):
            output.add_graph_finalizer(drop)


def around_backend(wrapper: Callable[[Any, torch.fx.GraphModule, Any], Any]) -> None:
    """The graph that Dynamo is tracing goes to `wrapper(backend, graph, inputs)`, and not straight to its back end.

    Only under a plain `torch.compile`. Other callers keep the graph, or pickle what the back end gives.
    """

    def wrap(_: torch.fx.GraphModule) -> None:
        backend = output.compiler_fn
        output.compiler_fn = functools.wraps(backend, updated=())(lambda graph, inputs: wrapper(backend, graph, inputs))

    with contextlib.suppress(AttributeError):
        output = _find("torch._dynamo.symbolic_convert:InstructionTranslator", None).current_tx().output
        maker = type(getattr(output.compiler_fn, "__self__", output.compiler_fn)).__name__
        if maker in ("WrapBackendDebug", "DDPOptimizer") and output.package is None and not output.export:
            output.add_graph_finalizer(wrap)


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
