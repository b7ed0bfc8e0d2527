"""A template: one strategy for an op, with its knobs."""

from __future__ import annotations

import importlib
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from ..core.device import KINDS, Device
from ..core.errors import DefinitionError
from ..core.space import Branch, Config
from ..core.workload import TensorSpec, Workload
from . import existing, spacefile
from .calling import call_by_name, evaluate, parameters_of, with_facts
from .families import BUILT_IN
from .knobs import Declared, Originals, spelled
from .options import Option, as_names, normalised, with_options

Overrides = Mapping[str, Sequence[Any]]


@with_options
@dataclass(eq=False)
class Template:
    """One way to compute an op.

    The kernel and every callback get what they name: a knob, an argument of the op (tensors as `TensorSpec`),
    `workload` or `device`.
    """

    kernel: Annotated[
        Any,
        Option(
            "A function that returns a `prim_func`, a `@tilelang.jit` or `@tilelang.autotune` kernel, or a factory "
            'that returns one. `"package.module:name"` names it, so that importing the op does not import TileLang.'
        ),
    ]
    _: KW_ONLY
    space: Annotated[
        Any,
        Option(
            "Values by knob, a list of configs, a callback that gives either, or the `Path` of a search-space file."
            " By default, the `configs` of a `@tilelang.autotune` kernel."
        ),
    ] = None
    valid: Annotated[
        Callable[..., bool] | None,
        Option("A callback that tells whether a config can serve a workload. Invalid ones are never built."),
    ] = None
    default: Annotated[
        Any,
        Option(
            "The config of an untuned call, or a callback; one that gives `None` passes to the op's next template. "
            "By default, the first valid config."
        ),
    ] = None
    trust_default: Annotated[
        bool,
        Option(
            "Whether `default` works out a better config than a winner of other sizes would be, as a cost model "
            "can. A miss that it serves then borrows only from a winner of the same sizes."
        ),
    ] = False
    guesses: Annotated[
        Callable[..., Iterable[Config] | None] | None,
        Option(
            "A callback that lists other promising configs, the best first, as a cost model can. A search tries "
            "them after the defaults, in up to half of its trials."
        ),
    ] = None
    covers: Annotated[
        Callable[..., bool] | None, Option("A callback that tells whether the template can serve a workload at all.")
    ] = None
    params: Annotated[
        Callable[..., Mapping[str, Any]] | None,
        Option("A callback that gives the kernel's other parameters, such as `dict(M=..., N=...)`."),
    ] = None
    arguments: Annotated[
        Sequence[str] | None,
        Option(
            "The argument, output or scratch buffer behind each parameter of the `prim_func`, where neither their "
            "names nor their order tell."
        ),
    ] = None
    scratch: Annotated[
        Sequence[str], Option("Parameters of the `prim_func` that are per-call scratch buffers.", as_names)
    ] = ()
    zeroed: Annotated[Sequence[str], Option("Outputs and scratch buffers that must start as zeros.", as_names)] = ()
    raises: Annotated[
        Mapping[str, Exception],
        Option(
            'How a CPU kernel reports bad data: `{"bad_index": IndexError("...")}` gives it a zeroed one-element '
            "buffer of that name, and the call raises if the kernel has set it."
        ),
    ] = field(default_factory=dict)
    strided: Annotated[
        bool, Option("Whether it reads any strides and alignment in place. If not, such tensors are copied for it.")
    ] = False
    layouts: Annotated[
        Callable[..., Mapping[str, TensorSpec]] | None,
        Option(
            "A callback that gives a `TensorSpec` for each argument or output that it needs in another layout than "
            "the contiguous one, such as `x.channels_last()`."
        ),
    ] = None
    packs: Annotated[
        Mapping[str, Callable[..., Any]],
        Option(
            "Arguments that the kernel takes in a form which depends on a knob: by name, a callback that gives that "
            "form from real tensors."
        ),
    ] = field(default_factory=dict)
    generic: Annotated[
        Callable[..., Mapping[str, Any]] | None,
        Option(
            "Makes it a kernel for any shape, which is not searched. It is built from ranks, dtypes, static "
            "arguments and its `default` config. This callback gives its integer parameters and the shapes of its "
            "scratch buffers, by name."
        ),
    ] = None
    device: Annotated[str | None, Option('`"cuda"` or `"cpu"`; by default both.')] = None
    name: Annotated[str, Option("Its value of the `strategy` knob; by default the kernel's name.")] = ""
    pass_configs: Annotated[Mapping[str, Any], Option("TileLang's pass options, added to the kernel's own.")] = field(
        default_factory=dict
    )
    compile_flags: Annotated[Sequence[str], Option("Flags for the compiler, added to the kernel's own.", as_names)] = ()

    def __post_init__(self) -> None:
        vars(self).update(normalised(Template, vars(self)))
        if self.device not in (None, *KINDS):
            raise DefinitionError(f"a template's device is 'cuda' or 'cpu', not {self.device!r}")
        if kind := existing.target_of(self.kernel)[0]:
            if self.device not in (None, kind):
                raise DefinitionError(
                    f"the kernel's target is {kind}, so its template's device cannot be {self.device}"
                )
            self.device = kind
        self._own_configs: dict[Hashable, Any] = {}  # asking a factory for them may trace it
        if self.raises and self.device != "cpu":
            raise DefinitionError("raises= would wait for the card: set device='cpu', and assert on CUDA")
        if not isinstance(self.packs, Mapping) or not all(map(callable, self.packs.values())):
            raise DefinitionError('packs= gives a callback for each argument, as in {"w": lambda w, block: ...}')
        self.scratch, self.zeroed = (*self.scratch, *self.raises), (*self.zeroed, *self.raises)
        if isinstance(self.kernel, str):
            if ":" not in self.kernel:
                raise DefinitionError(f"name a kernel as 'package.module:name', not {self.kernel!r}")
            self.name = self.name or self.kernel.partition(":")[2]
        elif callable(self.kernel):
            self.name = self.name or getattr(existing.unwrap(self.kernel), "__name__", "template")
        else:
            raise DefinitionError(f"a template's kernel is a function or its name, not {self.kernel!r}")

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel.startswith(f"{BUILT_IN}.")

    def load(self) -> Any:
        if not isinstance(self.kernel, str):
            return self.kernel
        module, name = self.kernel.split(":")
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise DefinitionError(f"cannot find {name!r} in the module {module!r}: {error}") from error

    def tilelang_tuned(self) -> Any:
        """The kernel if it has `@tilelang.autotune`, else None."""
        return kernel if not self.is_built_in and hasattr(kernel := self.load(), "jit_impl") else None

    def laid_out(self, workload: Workload, specs: Mapping[str, TensorSpec | None]) -> dict[str, TensorSpec]:
        """Those of the workload's arguments or outputs that exist, as the kernel takes them."""
        offered = {**workload.tensors, **workload.statics, "workload": workload}
        wanted = call_by_name(self.layouts, offered) if self.layouts else {}
        return {
            name: wanted.get(name) or (spec if self.strided else spec.packed()) for name, spec in specs.items() if spec
        }

    def view(self, workload: Workload) -> Workload:
        """The workload that the kernel is given."""
        return replace(workload, tensors={**workload.tensors, **self.laid_out(workload, workload.tensors)})

    def facts(self, workload: Workload, device: Device) -> dict[str, Any]:
        """What a callback may ask for. Run-time scalars are left out: nothing built may depend on them."""
        return self._facts(self.view(workload), device)

    def _facts(self, workload: Workload, device: Device) -> dict[str, Any]:
        return {**workload.tensors, **workload.statics, "workload": workload, "device": device}

    def serves(self, workload: Workload, device: Device) -> bool:
        if self.device not in (None, device.kind):
            return False
        return self.covers is None or bool(call_by_name(self.covers, self.facts(workload, device)))

    def kernel_inputs(self, workload: Workload, device: Device, knobs: Config) -> tuple[dict[str, Any], dict[str, Any]]:
        """Everything that the kernel may ask for: the facts with the knobs, and what `params` gives."""
        view = self.view(workload)
        self._check_names(knobs, workload)
        facts = self._facts(view.shapeless() if self.generic else view.symbolic(), device)
        if knobs and not isinstance(self.space, Path):
            knobs = Originals(self._declared_space(workload, device), [self._default(workload, device) or {}]).of(knobs)
        facts |= knobs
        params = call_by_name(self.params, facts) if self.params else {}
        read = (
            {each.name if each.kind is not each.VAR_KEYWORD else "**" for each in parameters_of(self.params)}
            if params
            else set()
        )
        if "**" not in read and (hidden := sorted((params.keys() & knobs.keys()) - read)):
            raise DefinitionError(f"{self.name}: {hidden[0]!r} is both a knob and a key of params")
        return facts, dict(params)

    def _check_names(self, knobs: Iterable[str], workload: Workload) -> None:
        taken = {*workload.tensors, *workload.statics, *workload.scalars, "workload", "device"}
        if clash := sorted(taken.intersection(knobs)):
            raise DefinitionError(
                f"{self.name}: the knob {clash[0]} would hide the op's {clash[0]}; rename one of them"
            )

    def run_time_sizes(self, workload: Workload, device: Device, knobs: Config) -> Mapping[str, Any]:
        return call_by_name(self.generic, {**self.facts(workload, device), **knobs}) if self.generic else {}

    def branch(self, workload: Workload, device: Device, overrides: Overrides, label: Config) -> Branch:
        """This template's part of the space. `label` is added to each config."""
        facts, declared = self.facts(workload, device), self._declared_space(workload, device)
        originals, rule = Originals(declared), None if self.valid is None else with_facts(self.valid, facts)

        def valid(config: Config) -> bool:
            return rule is None or bool(rule(originals.of(config)))

        if isinstance(declared, Mapping):
            self._check_names(declared, workload)
            knobs = {name: _distinct(spelled([*overrides.get(name, values)])) for name, values in declared.items()}
            return Branch({**{name: [value] for name, value in label.items()}, **knobs}, valid)
        self._check_names({name for config in declared for name in config}, workload)
        configs = [{**label, **spelled(config)} for config in declared]
        for name, values in overrides.items():
            configs = _override(configs, name, spelled(values))
        return Branch.from_configs(configs, valid)

    def accepts(self, config: Config, workload: Workload, device: Device, label: Config, was_tuned: bool) -> bool:
        """Whether a config from elsewhere is valid here.

        A manifest may have given a knob more values. But a space that is computed may leave out what does not suit the
        workload, so only a config that `was_tuned` on it may lie outside that.
        """
        branch = self.branch(workload, device, {}, label)
        if config in branch:
            return True
        has_knobs = config.keys() in (branch.knobs.keys(), *(each.keys() for each in branch.listed or ()))
        if (was_tuned or isinstance(self.space, Mapping | Path)) and has_knobs and branch.valid(config):
            return True
        return config == self.default_config(workload, device, label)  # last, since it may run a cost model

    def default_config(self, workload: Workload, device: Device, label: Config) -> Config | None:
        """The declared default if it is valid, else the first valid config."""
        branch = self.branch(workload, device, {}, label)
        if self.default is not None:
            declared = self._default(workload, device)
            if declared is None:
                return None
            if (config := _completed(declared, branch, label)) in branch or branch.valid(config):
                return config
        return next(iter(branch), None)

    def guessed_configs(self, workload: Workload, device: Device, label: Config) -> list[Config]:
        """They may lie outside the space."""
        if (given := evaluate(self.guesses, self.facts(workload, device))) is None:
            return []
        branch, guesses = self.branch(workload, device, {}, label), list(given)
        if not all(isinstance(each, Mapping) for each in guesses):
            raise DefinitionError(f"{self.name}: guesses gives a list of configs, not {given!r}")
        return [_completed(each, branch, label) for each in guesses]

    def _default(self, workload: Workload, device: Device) -> Config | None:
        return evaluate(self.default, self.facts(workload, device))

    def fixed_knobs(self, kind: str | None = None) -> Mapping[str, Sequence[Any]]:
        """The knobs, where they do not depend on a workload. With no `kind` of device, those of any."""
        if isinstance(self.space, Path):
            kind = self.device or kind
            return (
                spacefile.knobs_in(self.space, kind, self.name) if kind else spacefile.all_knobs(self.space, self.name)
            )
        return (
            {name: spelled([*values]) for name, values in self.space.items()} if isinstance(self.space, Mapping) else {}
        )

    def knobs(self, workload: Workload, device: Device) -> Mapping[str, Sequence[Any]]:
        return self.fixed_knobs(device.kind) or self.branch(workload, device, {}, {}).knobs

    def _declared_space(self, workload: Workload, device: Device) -> Declared:
        if isinstance(self.space, Path):
            return spacefile.knobs_in(self.space, device.kind, self.name)
        if self.generic:
            return {}
        declared = evaluate(self.space, self.facts(workload, device))
        if declared is None:
            if (key := (workload.key, *workload.dynamic_sizes.values(), device)) not in self._own_configs:
                self._own_configs[key] = self._tilelang_configs(replace(workload, dynamic={}), device)
            declared = self._own_configs[key]
        if isinstance(declared, Mapping):
            for name, values in declared.items():
                if isinstance(values, str) or not isinstance(values, Sequence) or not values:
                    raise DefinitionError(f"{self.name}: the knob {name} needs a list of values, not {values!r}")
            return declared
        configs = list(declared)
        if not all(isinstance(config, Mapping) for config in configs):
            raise DefinitionError(f"{self.name}: a space maps knobs to values, or lists configs; got {declared!r}")
        return configs

    def _tilelang_configs(self, workload: Workload, device: Device) -> Any:
        kernel = self.load()
        facts, params = self.kernel_inputs(workload, device, {})
        inputs = facts | params
        if inspect.isfunction(kernel):  # a factory, whose product may have the configs
            kernel = call_by_name(kernel, inputs)
        configs = getattr(kernel, "configs", None)
        if not callable(configs):
            return {} if configs is None else configs
        # TileLang calls `configs` with the kernel's own arguments.
        names = inspect.signature(existing.unwrap(kernel)).parameters
        given = list(itertools.takewhile(inputs.__contains__, names))
        try:
            inspect.signature(configs).bind(*given)
        except TypeError:
            made = call_by_name(configs, inputs)
        else:
            made = configs(*(inputs[name] for name in given))
        return made if isinstance(made, Mapping) else list(made)


def _completed(declared: Config, branch: Branch, label: Config) -> Config:
    """A knob that is left out takes its first value, unless only other configs of a list have that knob."""
    config = {**{name: values[0] for name, values in branch.knobs.items()}, **spelled(declared)}
    return listed if config not in branch and (listed := {**label, **spelled(declared)}) in branch else config


def _distinct(values: Sequence[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _override(configs: list[Config], knob: str, values: Sequence[Any]) -> list[Config]:
    """Keep the listed configs that have one of `values`, and try each new value in all of them."""
    new = [value for value in values if all(config.get(knob) != value for config in configs)]
    kept = [config for config in configs if knob not in config or config[knob] in values]
    return kept + [{**config, knob: value} for config in configs if knob in config for value in new]
