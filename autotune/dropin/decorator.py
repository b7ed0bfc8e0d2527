"""`@autotune.tuned`, which stands where `@tilelang.autotune` stood."""

from __future__ import annotations

import dataclasses
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import tilelang
import torch
from tilelang.autotuner import get_autotune_inputs
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl, JITKernel
from torch.compiler import is_dynamo_compiling

from ..core.device import Device
from ..core.errors import ArgumentError
from ..core.space import Config
from ..definition.existing import TILELANG_DEFAULT
from . import arguments, budget
from .calls import describe_call
from .kernel import TunedKernel
from .one_config import kernel_with
from .problem import Inputs, KernelCall, compile_args
from .serving import kernel_for

Served = tuple[JITKernel, Sequence[tuple[int, str, Any]] | None]
"""A kernel; and for an eager function the place, name and default of each argument that is passed on to it."""


class DescribedTensor(NamedTuple):
    """What TileLang hands a `configs` function in place of a tensor. Its fields have a tensor's names too."""

    kind: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def tuned(
    func: None = None,
    *,
    configs: Any,
    warmup: int = 25,
    rep: int = 100,
    timeout: float = 100,
    supply_type: tilelang.TensorSupplyType = tilelang.TensorSupplyType.Auto,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[..., Any] | None = None,
    rtol: float = TILELANG_DEFAULT,
    atol: float = TILELANG_DEFAULT,
    max_mismatched_ratio: float = TILELANG_DEFAULT,
    skip_check: bool = False,
    manual_check_prog: Callable[..., Any] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Sequence[str] | None = None,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
    trials: int | None = None,
) -> Callable[[JITImpl], TunedFunction]:
    """Tune a `@tilelang.jit` function at its first call with each set of arguments, and keep the winners.

    The arguments are those of `tilelang.autotune`; docs/drop-in.md says what becomes of each. `trials` is the most
    configs to try.
    """
    given = {name: value for name, value in locals().items() if name not in ("func", "trials")}
    if func is not None:
        raise ArgumentError("give it configs by name, and put it above @tilelang.jit: @autotune.tuned(configs=[...])")

    def decorate(jit: JITImpl) -> TunedFunction:
        if not isinstance(jit, JITImpl):
            raise ArgumentError(f"only a @tilelang.jit function can be tuned, and {jit!r} is none")
        return TunedFunction(jit_impl=jit, **given).limited_to(trials)

    return decorate


class TunedFunction(AutoTuneImpl):
    def __post_init__(self) -> None:
        super().__post_init__()
        jit = self.jit_impl
        self._function, self._parameters = jit.func.orig_func, jit.signature.parameters
        self.__name__, self.__doc__ = self._function.__name__, self._function.__doc__
        self.trials: int | None = None
        self.configs: Any = arguments.repeatable(self.configs)
        arguments.check_profile(self)
        arguments.check_early_stop(self.early_stop, self.early_stop_factor)
        ignored = self.do_not_specialize
        self._ignored = {ignored} if isinstance(ignored, str) else set(ignored or ())
        self._positional = [name for name, each in self._parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._run_time = [name for name in self._parameters if name in jit.func.tensor_args]
        self._has_scalars = False  # among those, as far as calls have shown
        self._warm: dict[Hashable, Served] = {}
        self._served: dict[Hashable, Served] = {}
        self._lock = threading.RLock()
        self._pinned: dict[str, TunedFunction] = {}  # what `with_config` has given
        self._knobs: Mapping[str, Any] = {}  # in one of those, with the function that it came from
        self._unpinned: TunedFunction | None = None

    @classmethod
    def like(cls, theirs: AutoTuneImpl) -> TunedFunction:
        return cls(**{each.name: getattr(theirs, each.name) for each in dataclasses.fields(AutoTuneImpl)})

    def limited_to(self, trials: int | None) -> TunedFunction:
        budget.options_for(self.timeout, trials, 1)  # which checks it
        self.trials = trials
        return self

    def with_config(self, /, **knobs: Any) -> TunedFunction:
        """This function with these knobs, and the winner's others. The config is checked, and raises if it fails."""
        if (pinned := self._pinned.get(key := repr(knobs))) is None:
            pinned = self._pinned[key] = TunedFunction.like(self).limited_to(self.trials)
            pinned._knobs, pinned._unpinned = {**self._knobs, **knobs}, self._unpinned or self
        return pinned

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # it would go on to trace the search
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        wants_kernel = kwargs.pop("__return_kernel", False) if kwargs else False
        key: Any = (args, *kwargs.items())
        if self._run_time:  # an eager function's tensors count by their shapes, and its scalars not at all
            key = [
                (each.shape, each.stride(), each.dtype, each.device) if isinstance(each, torch.Tensor) else each
                for each in ((*args, *kwargs.values()) if kwargs else args)
            ]
            key = self._without_scalars(key, args, kwargs) if self._has_scalars else key
            key = (*key, tuple(kwargs))
        try:
            served = self._warm.get(key)
        except TypeError:
            served = None
        kernel, passed = served or self._serve(key, args, kwargs)  # not in the handler, which its errors would quote
        if passed is None or wants_kernel:
            return kernel
        count = len(args)
        return kernel(*[args[place] if place < count else kwargs.get(name, usual) for place, name, usual in passed])

    def _without_scalars(self, key: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = [*self._positional[: len(args)], *[""] * (len(args) - len(self._positional)), *kwargs]
        pairs = zip(names, key, strict=True)
        return [type(each) if name in self._run_time and type(each) is not tuple else each for name, each in pairs]

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        return self(*args, **kwargs, **{"__return_kernel": True})

    def _serve(self, key: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Served:
        """The slow path, for a new way of spelling a call."""
        given = self._bound(args, kwargs)
        with self._lock:
            if (name := self._key_of(given, ())) not in self._served:
                kernel = self._kernel(given, args, kwargs)
                places = {name: place for place, name in enumerate(self._positional)}
                passed = [(places.get(name, 1 << 30), name, self._default_of(name)) for name in self._run_time]
                self._served[name] = kernel, passed if self.jit_impl.mode == "eager" else None
            self._has_scalars |= any(isinstance(given.get(each), int | float) for each in self._run_time)
            # Each `T.dynamic` is a new object, and the key would keep a tensor that is no run-time argument alive.
            held = (value for each, value in given.items() if each not in self._run_time)
            if not any(isinstance(each, tilelang.tvm.tirx.PrimExpr | torch.Tensor) for each in held):
                self._warm[key] = self._served[name]
            return self._served[name]

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Knobs may be left out, and an eager function also takes the names of its sizes."""
        given = dict(zip(self._positional, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"{self.__name__}() got multiple values for argument {twice.pop()!r}")
        more = {"args": tuple(args[len(given) :])} if len(args) > len(given) else {}
        return given | more | dict(kwargs)

    def _default_of(self, name: str) -> Any:
        return None if (usual := self._parameters[name].default) is inspect.Parameter.empty else usual

    def _key_of(self, given: Mapping[str, Any], ignored: Any) -> Hashable:
        """Defaults are not filled in: a knob that is given its default is not tuned."""
        return tuple(
            (name, _described(value), getattr(value, "device", None))
            if isinstance(value, torch.Tensor) or name not in self._run_time
            else (name, value is None)
            for name, value in sorted(given.items())
            if name not in ignored
        )

    def _kernel(self, given: Mapping[str, Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> JITKernel:
        jit, configs = self.jit_impl, self._configs(args, kwargs)
        place = next((each.device for each in self._tensors(given) if not each.is_meta), None)
        if fixed := self._fixed(given, configs):
            if self._unpinned:
                raise ArgumentError(f"give the knob {min(fixed)} to with_config, and not to the call as well")
            lacking = (self._parameters.get(name) for name in _knobs_in(configs) - given.keys())
            if not any(each and each.default is each.empty for each in lacking):
                return _for_device(jit, place).compile(*args, **kwargs)  # its caller has chosen, and nothing is tuned
        call = self._call(args, kwargs, configs, device := arguments.device_for(compile_args(jit), place))

        options = budget.options_for(self.timeout, self.trials, len(configs))
        if self._unpinned:
            tune = partial(self._unpinned.compile, *args, **kwargs)
            return kernel_with(call, self._knobs, tune, self._inputs(given), options)
        family = self._key_of(given, self._ignored), device
        kernel = kernel_for(call, self._inputs(given), options, self._tuner_cache.get(family))
        self._tuner_cache.setdefault(family, kernel)
        if jit.debug_root_path:
            _write_sources(Path(jit.debug_root_path), kernel)
        return kernel

    def kernel_call(self, args: Sequence[Any], kwargs: Mapping[str, Any], device: Device) -> tuple[KernelCall, Inputs]:
        """The call with these arguments, for a device that need not be present."""
        return self._call(args, kwargs, self._configs(args, kwargs), device), self._inputs(self._bound(args, kwargs))

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], configs: Sequence[Config], device: Device
    ) -> KernelCall:
        given = self._bound(args, kwargs)
        fixed = self._fixed(given, configs)
        left_out = {*self._run_time, *_knobs_in(configs), *self._ignored}
        usual = {name: each.default for name, each in self._parameters.items() if each.default is not each.empty}
        statics = {name: value for name, value in (usual | given).items() if name not in left_out}
        trace, compiling = partial(self._trace, *self._without_values(args, kwargs)), compile_args(self.jit_impl)
        call = KernelCall(self._function, trace, [each | fixed for each in configs], statics, compiling, self, device)
        call.described = describe_call(self._function, self.jit_impl, given, len(args), bool(get_autotune_inputs()))
        return call

    def _fixed(self, given: Mapping[str, Any], configs: Sequence[Config]) -> Config:
        """The knobs that the caller has chosen."""
        return {name: given[name] for name in sorted((given.keys() & _knobs_in(configs)) - self._ignored)}

    def _configs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Config]:
        configs = self.configs
        if callable(configs):
            configs = configs(*map(_described, args), **{name: _described(each) for name, each in kwargs.items()})
        return arguments.listed(configs, self._function)

    def _tensors(self, given: Mapping[str, Any]) -> list[torch.Tensor]:
        return [each for name in self._run_time if isinstance(each := given.get(name), torch.Tensor)]

    def _inputs(self, given: Mapping[str, Any]) -> Inputs:
        if (captured := get_autotune_inputs()) is not None:
            return Inputs(captured)
        if self.supply_prog is not None:
            return Inputs(supply_prog=self.supply_prog)
        tensors, lacking = self._tensors(given), [name for name in self._run_time if name not in given]
        is_whole = all(self._parameters[name].default is not inspect.Parameter.empty for name in lacking)
        is_real = tensors and is_whole and not any(each.is_meta for each in tensors)
        if is_real and self.supply_type is tilelang.TensorSupplyType.Auto:
            return Inputs([given.get(name, self._default_of(name)) for name in self._run_time])
        return Inputs()

    def _without_values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """A trace reads only their shapes, and the kernel must not keep its first call's tensors alive."""

        def light(name: str, value: Any) -> Any:
            if name in self._run_time and isinstance(value, torch.Tensor):
                return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
            return value

        named = [*map(light, self._positional, args), *args[len(self._positional) :]]
        return named, {name: light(name, value) for name, value in kwargs.items()}

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any], knobs: Config) -> Any:
        names = self._positional[: len(args)]
        placed = [*(knobs.get(name, value) for name, value in zip(names, args, strict=False)), *args[len(names) :]]
        return self.jit_impl.get_tir(*placed, **{**kwargs, **{k: v for k, v in knobs.items() if k not in names}})


def _for_device(jit: JITImpl, place: torch.device | None) -> JITImpl:
    """With no target, TileLang never builds for the CPU, where a tuned call of the same function would run."""
    is_cpu = place.type == "cpu" if place else not torch.cuda.is_available()
    return dataclasses.replace(jit, target="c") if is_cpu and str(compile_args(jit).target) == "auto" else jit


def _knobs_in(configs: Sequence[Config]) -> set[str]:
    return {name for config in configs for name in config} - {arguments.PASS_CONFIGS}


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return DescribedTensor("tensor", str(value.dtype), tuple(value.shape), value.stride())
    if type(value) in (list, tuple):
        return tuple(map(_described, value))
    return str(value) if isinstance(value, tilelang.tvm.tirx.PrimExpr) else value


def _write_sources(folder: Path, kernel: TunedKernel) -> None:
    """Under the names that TileLang gives them."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"tilelang_jit_kernel_{kernel.call.name}.c").write_text(kernel.get_kernel_source(), encoding="utf-8")
    (folder / f"tilelang_jit_program_{kernel.call.name}.py").write_text(kernel.prim_func.script(), encoding="utf-8")
