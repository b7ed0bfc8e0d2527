"""`@autotune.op`, and the declaration of each of its options."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import torch

from ..core.errors import DefinitionError
from ..core.workload import TensorSpec, Workload
from ..definition import registry
from ..definition.comparison import as_comparison
from ..definition.op import Op, OpFunction
from ..definition.options import Option, as_names, normalised, with_options
from ..definition.template import Template
from .entry import make_entry, renew_entry

P = ParamSpec("P")


def _beside_caller(folder: str | os.PathLike[str] | None) -> Path | None:
    """A library's folder must be found from any working directory."""
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike):
        raise DefinitionError(f"winners= takes the path of a folder, not {folder!r}")
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "autotune":
        frame = frame.f_back
    path = Path(frame.f_globals.get("__file__") or "").parent.joinpath(folder).resolve()
    if path.is_file():
        raise DefinitionError(f"winners= takes a folder, and {path} is a file")
    return path


@with_options
def op(
    *templates: Template,
    name: Annotated[str | None, Option("Its name in manifests and in the cache; by default the function's.")] = None,
    aliases: Annotated[Sequence[str], Option("Other names for it in manifests.", as_names)] = (),
    scalars: Annotated[
        Sequence[str],
        Option("Arguments that the kernel takes at run time, so that one kernel serves all their values.", as_names),
    ] = (),
    dynamic: Annotated[
        Mapping[str, Mapping[int, str]] | None,
        Option('Dimensions for which one kernel serves all sizes, as `{"x": {0: "rows"}}`.', lambda given: given or {}),
    ] = None,
    varies: Annotated[
        Mapping[str, Mapping[int, str]] | Callable[..., Workload | None] | None,
        Option(
            "Dimensions that are fixed in a kernel until a program's calls vary in them, and are then `dynamic`. A "
            "callback gives `None`, or the workload with its `dynamic` set, and perhaps other views of its tensors."
        ),
    ] = None,
    mutates: Annotated[
        Sequence[str] | Mapping[str, str | None],
        Option(
            'Tensors that are updated in place. `{"running_mean": "training"}` means only when that flag is set.',
            lambda given: given if isinstance(given, Mapping) else dict.fromkeys(as_names(given)),
        ),
    ] = (),
    constants: Annotated[
        Sequence[str],
        Option(
            "Tensors, such as weights, that change only by in-place operations which PyTorch counts, if at all. What "
            "a template's `packs` make of them is kept between calls.",
            as_names,
        ),
    ] = (),
    modes: Annotated[
        Sequence[str],
        Option(
            "PyTorch's global switches that belong to the workload: `tf32`, `conv_tf32`, `deterministic`, "
            "`cudnn_deterministic`.",
            as_names,
        ),
    ] = (),
    outputs: Annotated[
        Sequence[str] | Mapping[str, Callable[..., TensorSpec | None]] | None,
        Option(
            "Their names, or by name a callback that gives each one's `TensorSpec` or `None`. Without callbacks, "
            "the reference runs on meta tensors. The default names are `out`, or `out0`, `out1` and so on.",
            lambda given: as_names(given) if isinstance(given, str) else given,
        ),
    ] = None,
    hidden: Annotated[
        Sequence[str],
        Option("Outputs that the reference returns for `backward`, and that callers do not get.", as_names),
    ] = (),
    zeros_if_empty: Annotated[bool, Option("Whether an empty input gives zeros, with no kernel.")] = False,
    autocast: Annotated[
        str,
        Option(
            "What `torch.autocast` does to its float tensors: `keep` them, cast them to the `lower` precision or to"
            " `float32`, or whatever it does to the first float result of the `reference`."
        ),
    ] = "reference",
    uncast: Annotated[
        Sequence[str], Option("Tensors that autocast leaves as they are, as it does those that are mutated.", as_names)
    ] = (),
    validate: Annotated[
        Callable[..., None] | None,
        Option(
            "A callback that raises for arguments that the op rejects. It runs again for each new value of a scalar"
            " that it names."
        ),
    ] = None,
    canonical: Annotated[
        Callable[..., Mapping[str, Any]] | None,
        Option(
            "A callback that gives static arguments and modes in one spelling, so that equal calls share a workload."
        ),
    ] = None,
    same_as: Annotated[
        Callable[..., Workload | None] | None,
        Option(
            "A callback that gives the plainest `Workload` for which the kernels do the same work, or `None`. It may "
            "be of another op with these templates. Workloads that give the same one share a search."
        ),
    ] = None,
    tolerance: Annotated[
        Any, Option("`(rtol, atol)` or one number for both; a mapping of these by output; or a callback.")
    ] = None,
    compare: Annotated[
        Callable[..., Any] | None,
        Option(
            "A function that takes the place of the tolerances. It gets the actual and the expected results, and the "
            "real arguments that it names after those. It rejects a kernel by giving false or by an assertion.",
            as_comparison,
        ),
    ] = None,
    has_reference: Annotated[
        bool,
        Option(
            "If false, the function only describes the outputs, as `torch.empty_like(x)` does, and a config must "
            "agree with most of the others. A miss then tunes, and PyTorch never serves."
        ),
    ] = True,
    reference_dtype: Annotated[
        torch.dtype | None, Option("A wider float dtype in which to run the reference when checking.")
    ] = None,
    inputs: Annotated[
        Callable[..., Any] | Mapping[str, Callable[..., Any]] | None,
        Option(
            "A function that makes test data, or several by name. It gets random tensors, and changes them or "
            "returns replacements by name. The first makes the data that is timed, and the others make hard cases.",
            lambda given: {"typical": given} if callable(given) else given or {},
        ),
    ] = None,
    baseline: Annotated[
        Callable[..., Any] | None,
        Option("A faster PyTorch function to race against and to fall back on. It omits hidden outputs."),
    ] = None,
    baseline_inputs: Annotated[
        Callable[..., Mapping[str, Any]] | None,
        Option(
            "For an argument that PyTorch would keep in another form, such as a packed mask: a callback from the "
            "real arguments to replacements by name."
        ),
    ] = None,
    torch_if_untuned: Annotated[
        bool | Callable[..., bool],
        Option(
            "Whether an untuned config is likely to lose to PyTorch, or a callback that tells. With `allow_torch`, "
            "the `nearest` policy then leaves a miss to PyTorch."
        ),
    ] = False,
    torch_if_compiled: Annotated[
        bool | Callable[..., bool],
        Option(
            "Whether the code that `torch.compile` makes of the PyTorch function is likely to be faster, or a callback "
            "that tells, which may also name `device` and `tuned`. With `allow_torch`, a graph then holds "
            "PyTorch's ops."
        ),
    ] = False,
    backward: Annotated[
        Callable[..., Mapping[str, torch.Tensor | None]] | None,
        Option(
            "A callback from `grad_<output>`, real arguments and outputs, `needs`, `shapes`, `strides`, `dtypes` and "
            "`in_graph` to gradients by argument name. The tensors that it names are saved."
        ),
    ] = None,
    pure_backward: Annotated[
        bool,
        Option(
            "Whether `backward` only calls ops, and which ones depends on nothing but its tensors' layouts and its "
            "other arguments. Its calls are then recorded once, and repeated without Python."
        ),
    ] = False,
    cost: Annotated[
        Callable[..., tuple[float, ...]] | None,
        Option(
            "A callback that gives `(bytes, flops)`; by default each tensor moves once. A third number is the bytes"
            " that the plain algorithm moves, where that reads a tensor twice."
        ),
    ] = None,
    rows: Annotated[
        Callable[[dict[str, Any]], Sequence[dict[str, Any]]] | None,
        Option("A function that rewrites a manifest row into one or more, to supply defaults or other spellings."),
    ] = None,
    route: Annotated[
        Callable[..., tuple[Callable[..., Any], dict[str, Any]] | None] | None,
        Option(
            "A callback that sees each call's real arguments first. It returns `None`, or `(function, arguments by "
            "name)` to serve the call instead. Its further parameters need defaults, and join the op's signature."
        ),
    ] = None,
    variant: Annotated[
        str | None,
        Option("Text that tells apart ops of one name that compute different things. It is part of every key."),
    ] = None,
    winners: Annotated[
        str | os.PathLike[str] | None,
        Option(
            "A folder of winners that are shipped with the op. A relative path starts at the file that gives it.",
            _beside_caller,
        ),
    ] = None,
) -> Callable[[Callable[P, Any]], OpFunction[P]]:
    """Make an op of a PyTorch function, which becomes its signature and its reference.

    Each of `templates` is one strategy for it. Callbacks get the arguments that they name, with tensors as `TensorSpec`
    unless they are said to be real.
    """
    options = normalised(op, locals())
    if len(templates) == 1 and callable(templates[0]):
        raise DefinitionError("@autotune.op needs a template: @autotune.op(autotune.Template(kernel, space={...}))")
    if baseline is not None and not has_reference:
        raise DefinitionError("a baseline is a reference: make it the op's function, and leave has_reference out")

    def decorate(reference: Callable[P, Any]) -> OpFunction[P]:
        op_name = name or reference.__name__
        if not (op_name.isidentifier() and op_name.isascii()) or op_name in ("imports", "tuning"):
            raise DefinitionError(f"an op cannot be called {op_name!r}; give it an ASCII identifier with name=")
        definition = Op(reference, templates, _top_level_caller(), options | {"name": op_name})
        registry.register(definition)
        definition.function = make_entry(definition)
        definition.on_new_outputs = partial(renew_entry, definition)
        return definition.function

    return decorate


def _top_level_caller() -> tuple[str, int]:
    """The module being run, which is not the reference's own when a factory makes the op."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_lineno
