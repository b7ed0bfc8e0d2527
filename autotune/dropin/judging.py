"""`ref_prog`, `manual_check_prog` and TileLang's tolerances, as an op's expected results and comparison."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checking.cases import make_case, recipes
from ..checking.compare import compare, root_mean_square
from ..checking.given import AS_GIVEN, GIVEN, GivenTensors, Snapshot
from ..checking.integers import Refusing
from ..checking.tensors import bits
from ..core.errors import ArgumentError
from ..core.workload import TensorSpec, Workload
from ..definition.comparison import Comparison, Tensors, verdict_of
from ..definition.existing import TILELANG_DEFAULT
from ..definition.op import Op
from ..definition.tolerance import Tolerance

_GROSS = 0.1  # of an element, or of the results' usual size


def call_in_order(ref_prog: Callable[..., Any], inputs: Sequence[str], /, **values: Any) -> Any:
    return ref_prog(*(values.get(name) for name in inputs))


def expect(
    reference: Callable[..., Any], outputs: Sequence[str], written: Sequence[str], values: dict[str, Any]
) -> dict[str, Tensor]:
    """It gives the outputs, with None for any that is not to be checked, and may update arguments as the kernel does.

    For a kernel that is handed all its tensors, it may give those that are written.
    """
    before = {name: values[name].clone() for name in written}
    returned = reference(**values)
    results = [] if returned is None else list(returned) if isinstance(returned, list | tuple) else [returned]
    names = outputs or (written if results else ())
    if len(results) != len(names):
        raise ArgumentError(f"ref_prog gives {len(results)} results, and the kernel has {len(names)}")
    device = next(each.device for each in values.values() if isinstance(each, Tensor))
    updated = {name: values[name] for name in written if not torch.equal(bits(values[name]), bits(before[name]))}
    pairs = zip(names, results, strict=True)
    return updated | {name: torch.as_tensor(each, device=device) for name, each in pairs if each is not None}


def record(
    op: Op, workload: Workload, given: GivenTensors | None, device: torch.device
) -> dict[str, Callable[[dict[str, Any]], dict[str, Tensor]]]:
    """Runs the reference here, on each case that it accepts. A worker draws the same values from the same seeds."""
    recorded: dict[str, Callable[[dict[str, Any]], dict[str, Tensor]]] = {}
    with torch.no_grad(), torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        for recipe in (each for each in recipes(op, workload, None, given) if each.name in (op.cases or ())):
            if recipe.name in AS_GIVEN and GIVEN in recorded:
                recorded[recipe.name] = recorded[GIVEN]
                continue
            with Refusing() if recipe.is_optional and device.type == "cuda" else nullcontext():
                case = make_case(op, recipe, device)
            if case:
                results = {name: each.contiguous() for name, each in case.expected.items()}
                specs = Workload(op.name, {name: TensorSpec.of(each) for name, each in results.items()})
                recorded[recipe.name] = partial(_recall, Snapshot(specs, results), list(results))
                del case, results  # before the next one is made
    return recorded


def _recall(recorded: GivenTensors, names: Sequence[str], values: dict[str, Any]) -> dict[str, Tensor]:
    device = next(each.device for each in values.values() if isinstance(each, Tensor))
    return {name: recorded.read(name).to(device) for name in names}


def by_hand(
    check: Callable[..., Any], names: Sequence[str], actual: Tensors, expected: Tensors, values: Mapping[str, Any]
) -> str | None:
    lists = ([results.get(name) for name in names] for results in (actual, expected))
    return verdict_of(partial(check, *lists), "manual_check_prog")


def by_numbers(
    rtol: float,
    atol: float,
    ratio: float,
    has_reference: bool,
    actual: Tensors,
    expected: Tensors,
    values: Mapping[str, Any],
) -> str | None:
    """TileLang's defaults would pass zeros as a softmax, and anything at all in a ragged tail.

    So the few elements that may miss the tolerance must still be near, unless the author has allowed more of them.
    """
    stated = None if rtol == atol == TILELANG_DEFAULT else Tolerance(rtol, atol)
    for name, wanted in expected.items():
        got = actual[name]
        if got.shape != wanted.shape:
            return f"{name} has the shape {list(got.shape)}, not {list(wanted.shape)}"
        if got.dtype == wanted.dtype and torch.equal(bits(got), bits(wanted)):
            continue
        tolerance = stated or _default(got.dtype, has_reference)
        limit, beyond = _limit(got.dtype, wanted, tolerance, stated), 0.0
        if ratio > TILELANG_DEFAULT:  # only an element that was never written is too far
            limit = Tolerance(0, torch.finfo(torch.float32).max)
        if not has_reference and wanted.is_floating_point() and not wanted.float().isfinite().all():
            beyond = ratio  # where an overflow begins depends on the order of the arithmetic
        if difference := compare(got, wanted, tolerance, ratio) or compare(got, wanted, limit, beyond):
            return f"{name} differs in {difference}"
    return None


def roughly(
    usual: Comparison, ratio: float, actual: Tensors, expected: Tensors, values: Mapping[str, Any]
) -> str | None:
    """On values that the author's tolerance was not meant for. The faults that only these show are gross ones."""
    share = ratio if ratio > TILELANG_DEFAULT else 0.0

    def is_far(got: Tensor, wanted: Tensor) -> bool:
        if got.shape != wanted.shape:
            return True
        return bool(compare(got, wanted, _limit(got.dtype, wanted, Tolerance(0, 0), None), share))

    difference = usual(actual, expected, values)
    return difference if difference and any(is_far(actual[name], expected[name]) for name in expected) else None


def _default(dtype: torch.dtype, has_reference: bool) -> Tolerance:
    if not dtype.is_floating_point:
        return Tolerance(0, 0)
    step = torch.finfo(dtype).eps
    if has_reference:
        return Tolerance(max(TILELANG_DEFAULT, step), TILELANG_DEFAULT)
    scaled = 2 * TILELANG_DEFAULT if dtype == torch.bfloat16 else TILELANG_DEFAULT
    return Tolerance(max(scaled, step), 0, scaled)


def _limit(dtype: torch.dtype, wanted: Tensor, tolerance: Tolerance, stated: Tolerance | None) -> Tolerance:
    if not dtype.is_floating_point:  # a quantised value may be rounded either way
        return stated or Tolerance(0, int(dtype in (torch.int8, torch.uint8)))
    largest = float(wanted.float().nan_to_num(0, 0, 0).abs().max())
    atol = max(_GROSS * root_mean_square(wanted), TILELANG_DEFAULT * largest, stated.atol if stated else 0)
    return Tolerance(max(_GROSS, tolerance.rtol), atol)
