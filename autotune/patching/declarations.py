"""How an op family declares its layers, the functions that its ops stand for, and what it can fuse."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch.nn import Module, functional

from ..core.errors import DefinitionError, suggest
from ..definition.families import BUILT_IN, import_layers
from ..runtime.watching import is_watched
from .metaclass import ReplacementMeta, disguised, original_of
from .torch_tools import adapt_pytorch

Registered = TypeVar("Registered", bound=type)


class Layer(metaclass=ReplacementMeta):
    """The first base of a layer: `class Tuned(autotune.Layer, torch.nn.GELU, replaces=torch.nn.GELU)`.

    Give it a `tuned_forward`, with the parameters of `forward`. That serves every call but those which a tracer, a mode
    or TorchScript has to see: these run the `forward` of the replaced class. A layer that defines `forward` itself must
    tell them apart with `autotune.watching`.

    `stands_for` names what the replaced `forward` calls: methods of its class, or functions of `torch.nn.functional`.

    A layer may add no state, since `patch` only changes the class of an existing module.
    """

    _shipped = ()  # type: tuple[tuple[Any, str, Any], ...]

    def __init_subclass__(cls, stands_for: Sequence[str] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        layer: Any = cls
        original: Any = original_of(cls)
        if original is not cls:
            cls._shipped = tuple(_as_shipped(original, name) for name in ("forward", *stands_for))
        if original is not cls and hasattr(cls, "tuned_forward") and layer.forward is original.forward:
            layer.forward = _choosing_forward(original)

    @classmethod
    def is_monkeypatched(cls) -> bool:
        """Whether a tool, as for LoRA or profiling, has replaced code that the layer stands for. That must then run.

        Call it on the class where you can: torch.compile then guards on the answer once, and not for each layer.
        """
        for owner, name, shipped in cls._shipped:  # noqa: SIM110 - a generator would take three times as long
            if getattr(owner, name) is not shipped:
                return True
        return False


def _as_shipped(original: type[Module], name: str) -> tuple[Any, str, Any]:
    """Where the code is kept, and the code. That is None if PyTorch's has been replaced already."""
    owner = original if hasattr(original, name) else functional
    if not hasattr(owner, name):
        raise DefinitionError(f"stands_for names {name!r}, which neither {original.__name__} nor F has")
    is_replaced = (owner is functional or original.__module__.startswith("torch.")) and not is_pytorchs(
        getattr(owner, name)
    )
    return owner, name, None if is_replaced else getattr(owner, name)


def is_pytorchs(function: Any) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return inspect.isbuiltin(function) or getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")


def _choosing_forward(original: type[Module]) -> Any:
    watched = is_watched  # the forward gets other globals

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_monkeypatched() or watched():
            return original.forward(self, *args, **kwargs)
        return self.tuned_forward(*args, **kwargs)

    return disguised(forward, original.forward)


@dataclass(frozen=True)
class Step:
    """A pointwise operation. A spelling is a function, a layer class or the name of a tensor method.

    Apart from `inplace`, a call is fused only if it passes exactly the `options`, which are in the order of its
    parameters. A layer must have them as attributes, and otherwise its default options.
    A binary step is commutative: the running value may be either of its operands.
    A `gate` multiplies the running value by what the spelling makes of it, as in `x * sigmoid(x)`.
    """

    name: str
    spellings: tuple[Any, ...]
    binary: bool = False
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    gate: bool = False


@dataclass(frozen=True)
class Fusion:
    """A layer that returns a new tensor, and the steps that follow it, as one call.

    `run` and `accepts` take the layer, its input, and the other operand of each binary step. Where `accepts` gives
    False, that call runs the layer and the steps as they were written.

    `layers` may instead hold functions that were given to `register_function`. All of the op's arguments then take the
    place of the layer and its input.

    `after` holds layers that may compute that input, from one tensor of the same rank. `run` and `accepts` then take
    such a layer first, and its input in place of its result. Where `accepts` gives False, that layer runs on its own,
    and then the fusion of the same steps that has no `after`. It has to wait for the steps' operands before that is
    known, unless `is_idle` is true of its input: it then runs where it was written, and `accepts` is not asked.
    """

    layers: tuple[Any, ...]
    steps: tuple[Step, ...]
    run: Callable[..., torch.Tensor]
    accepts: Callable[..., bool] | None = None
    after: tuple[type[Module], ...] = ()
    is_idle: Callable[[torch.Tensor], bool] | None = None

    @property
    def name(self) -> str:
        return " + ".join(step.name for step in self.steps)


@dataclass(frozen=True)
class Pattern:
    """A computation that models write out in several steps, and that one call can do.

    Each of the `spellings` computes it in PyTorch, from the same parameters. Those are annotated as `Tensor` or
    `float`, or else stand for any value. `run` takes the dtype that the result must have and then those arguments, and
    gives None for a call that it cannot serve. A spelling may return a tuple: its result, and then earlier values that
    the forward may go on to use. `run` then does too. With `fuses`, only `patch(fuse=True)` looks for it.

    `saves` names the parameters that `run` keeps for the backward pass; by default, it may keep any. Where the model's
    own code would not have kept one, and so is free to overwrite it, `run` gets a copy.

    With `accepts`, which takes the arguments, only the calls that it accepts are served. The others run as if the
    pattern did not exist, other patterns and all. While `is_idle()` is true, it is not even asked.
    """

    name: str
    spellings: tuple[Callable[..., Any], ...]
    run: Callable[..., Any]
    fuses: bool = False
    saves: tuple[str, ...] | None = None
    accepts: Callable[..., bool] | None = None
    is_idle: Callable[[], bool] | None = None


class Loss(NamedTuple):
    of_logits: Callable[..., torch.Tensor]
    of_product: Callable[..., torch.Tensor]


constructed: WeakValueDictionary[int, Module] = WeakValueDictionary()
"""By identity, the layers that a user built from our classes, and that `unpatch` so leaves alone."""

_layers: dict[type[Module], type[Module]] = {}
_fusions: list[Fusion] = []
_joining_fusions: list[Fusion] = []  # those that have `after`
_patterns: list[Pattern] = []
_losses: list[Loss] = []
_functions: dict[int, tuple[Callable[..., Any], Any]] = {}  # by identity: not all that a forward reads can be hashed


def register_layer(layer: Registered) -> Registered:
    """Have `patch` use this class in place of the one that it `replaces`. It may serve as a decorator."""
    if not (isinstance(layer, ReplacementMeta) and issubclass(layer, Module)) or original_of(layer) is layer:
        raise DefinitionError(f"declare {layer!r} as `class Ours(autotune.Layer, Theirs, replaces=Theirs)`")
    original: Any = original_of(layer)
    ours: Any = layer
    if not issubclass(layer, original):
        raise DefinitionError(f"{layer.__name__} replaces {original.__name__}, so it must derive from it")
    if inspect.unwrap(ours.__init__) is not inspect.unwrap(original.__init__):
        raise DefinitionError(f"{layer.__name__} can have no __init__: patch only changes an existing module's class")
    if ours.forward is original.forward:
        raise DefinitionError(f"{layer.__name__} needs a tuned_forward")
    adapt_pytorch()
    _note_constructions(ours)
    # The built-in layers are imported late, and must not displace a user's.
    if original not in _layers or layer.__module__.partition(".")[0] != BUILT_IN:
        _layers[original] = ours
        layers.cache_clear()
    return layer


def _note_constructions(layer: Any) -> None:
    @wraps(layer.__init__)
    def initialise(self: Module, /, *args: Any, **kwargs: Any) -> None:
        super(layer, self).__init__(*args, **kwargs)
        constructed[id(self)] = self

    layer.__init__ = initialise


def register_function(function: Callable[..., Any], op: Any) -> None:
    """Have `patch` put `op` in place of `function`, in any forward that calls it.

    The op must take the function's arguments by the same names, and return a new tensor.
    """
    if not callable(function) or isinstance(function, type):
        raise DefinitionError(f"register_function takes a function, such as F.linear, and then an op; not {function!r}")
    if not hasattr(op, "definition"):
        raise DefinitionError(f"register_function needs an op from @autotune.op, not {op!r}")
    if id(function) not in _functions or op.__module__.partition(".")[0] != BUILT_IN:
        _functions[id(function)] = (function, op.nowait)


def register_fusion(fusion: Fusion) -> None:
    """Have `patch(model, fuse=True)` look for this fusion."""
    if not isinstance(fusion, Fusion):
        raise DefinitionError(f"register_fusion takes an autotune.Fusion, not {fusion!r}")
    if not all(isinstance(each, type) or stand_in(each) for each in fusion.layers):
        import_layers()  # it may be a function that a built-in op stands for
    are_layers = all(isinstance(each, ReplacementMeta) for each in fusion.layers)
    if not (fusion.steps or fusion.after) or not fusion.layers or not (are_layers or all(map(stand_in, fusion.layers))):
        raise DefinitionError(
            "a Fusion needs one or more steps, and layers that derive from autotune.Layer, or registered functions"
        )
    if fusion.after and not (fusion.accepts and all(isinstance(each, ReplacementMeta) for each in fusion.after)):
        raise DefinitionError("a Fusion that has `after` needs `accepts`, and layers that derive from autotune.Layer")
    if fusion.is_idle and not fusion.after:
        raise DefinitionError("a Fusion that has `is_idle` needs `after`")
    (_joining_fusions if fusion.after else _fusions).append(fusion)


def register_pattern(pattern: Pattern) -> None:
    """Have `patch` look for this pattern. Where several end in the same step, the first to be registered wins."""
    if not isinstance(pattern, Pattern):
        raise DefinitionError(f"register_pattern takes an autotune.Pattern, not {pattern!r}")
    if not isinstance(pattern.spellings, tuple) or not pattern.spellings or not all(map(callable, pattern.spellings)):
        raise DefinitionError(f"the spellings of the pattern {pattern.name} must be a tuple of one or more functions")
    names = {name for spelling in pattern.spellings for name in inspect.signature(spelling).parameters}
    for name in set(pattern.saves or ()) - names:
        raise DefinitionError(f"the pattern {pattern.name} saves {name!r}; {suggest(name, names)}")
    _patterns.append(pattern)


def register_loss(of_logits: Callable[..., torch.Tensor], of_product: Callable[..., torch.Tensor]) -> None:
    """Have these compute `F.cross_entropy` of a language model's logits.

    One takes `(logits, target)` and the other `(input, weight, target, linear_bias=)`, for logits that were never
    computed. Both also take `weight`, `ignore_index`, `reduction`, `label_smoothing` and the result's `out_dtype`.
    """
    if not (callable(of_logits) and callable(of_product)):
        raise DefinitionError(f"register_loss takes two functions, not {of_logits!r} and {of_product!r}")
    is_built_in = getattr(of_product, "__module__", "").partition(".")[0] == BUILT_IN
    _losses.insert(0 if is_built_in else len(_losses), Loss(of_logits, of_product))


@cache
def layers() -> dict[type[Module], type[Module]]:
    """Each layer that is replaced, and its replacement. A subclass comes before its bases."""
    import_layers()
    return dict(sorted(_layers.items(), key=lambda pair: -len(pair[0].__mro__)))


def is_part_of_layer(kind: type) -> bool:
    """A registered layer, or a base of ours that it has."""
    return isinstance(kind, ReplacementMeta) and any(
        kind is each for ours in layers().values() for each in ours.__mro__
    )


def stand_in(function: Any) -> Any:
    """The op that was registered for it, or None."""
    found = _functions.get(id(function))
    return found and found[1]


def has_longer(fusion: Fusion) -> bool:
    """Whether another fusion goes on where this one ends."""
    count = len(fusion.steps)
    return any(len(other.steps) > count and other.steps[:count] == fusion.steps for other in _fusions)


def fusions() -> tuple[Fusion, ...]:
    import_layers()
    return tuple(_fusions)


def joining_fusions() -> tuple[Fusion, ...]:
    import_layers()
    return tuple(_joining_fusions)


def patterns() -> tuple[Pattern, ...]:
    """A user's come first, though the built-in ones may have been imported before."""
    import_layers()
    return tuple(sorted(_patterns, key=lambda each: each.spellings[0].__module__.partition(".")[0] == BUILT_IN))


def loss() -> Loss:
    import_layers()
    return _losses[-1]
