"""Gives a kernel the arguments whose form depends on a knob, and keeps the forms of constant ones between calls."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Container, Hashable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..backends.request import Request
from ..checking.check import WrongResultError
from ..checking.tensors import bits
from ..core import torch_private
from ..core.environment import WORKER_TEMP
from ..core.errors import DefinitionError, MismatchError
from ..core.workload import TensorSpec, Workload, digest
from ..definition.calling import call_by_name, parameters_of
from .steps import can_view

Pack = Callable[..., Tensor]
"""Takes the tensors and run-time scalars that the template's callback names."""


class _Packed(NamedTuple):
    tensor: Tensor
    storages: list[weakref.ref[torch.UntypedStorage]]
    versions: list[Any]


class _ConstantPack:
    """Packs once for each set of tensors, and again after PyTorch has changed one of them in place."""

    def __init__(self, pack: Pack, on_card: bool) -> None:
        self._pack, self._on_card = pack, on_card
        self._known: dict[Hashable, _Packed] = {}
        self._in_graphs: dict[Hashable, Any] = {}
        _watch_optimizers()

    def outdate(self, storages: Container[int]) -> None:
        """Those that were made from one of these, which are given by `id`."""
        for known in list(self._known.values()):
            if any(id(held()) in storages for held in known.storages):
                known.versions.clear()

    def __call__(self, *tensors: Tensor) -> Tensor:
        # By memory and not by object, since `weight.t()` is a new object each time.
        key = tuple([each.data_ptr() for each in tensors])
        versions = [None if each.is_inference() else torch_private.version_of(each) for each in tensors]
        known = self._known.get(key)
        if known and [held() for held in known.storages] != [each.untyped_storage() for each in tensors]:
            known = None  # another tensor has had this address
        is_current = known is not None and known.versions == versions
        if self._on_card and torch.cuda.is_current_stream_capturing():
            if not is_current:
                return self._pack(*tensors)  # it has no values until the graph is replayed
            if key not in self._in_graphs and WORKER_TEMP not in os.environ:  # a graph may outlive the plan
                self._in_graphs[key] = weakref.finalize(tensors[0].untyped_storage(), id, self)
        if known and is_current:
            return known.tensor
        with torch.inference_mode(False), torch.no_grad():
            packed = self._pack(*tensors)
            if known:  # in place, so that a graph which has captured it sees the change
                packed = known.tensor.copy_(packed)
            elif any(torch_private.is_alias_of(packed, each) for each in tensors):
                return packed  # holding a view would keep its tensor alive
        if self._on_card and not known:
            torch.cuda.current_stream(packed.device).synchronize()  # the next call may be on another stream
        forget = partial(_forget, weakref.ref(self), key)
        self._known[key] = _Packed(packed, [weakref.ref(each.untyped_storage(), forget) for each in tensors], versions)
        return packed


def _forget(owner: weakref.ref[_ConstantPack], key: Hashable, storage: object) -> None:
    if pack := owner():
        pack._known.pop(key, None)
        pack._in_graphs.pop(key, None)


_constant_packs: weakref.WeakValueDictionary[Hashable, _ConstantPack] = weakref.WeakValueDictionary()
"""Launches that pack alike share one, or a weight would have a copy for each batch size."""


@cache
def _watch_optimizers() -> None:
    """A fused optimizer changes its parameters and leaves their versions as they were."""

    def after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        updated = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
        storages = {id(each.untyped_storage()) for each in updated if each.layout == torch.strided}
        for pack in list(_constant_packs.values()):
            pack.outdate(storages)

    register_optimizer_step_post_hook(after_step)


def with_packing(
    launch: Callable[..., Any],
    request: Request,
    declared: Mapping[str, TensorSpec],
    allocator: Callable[[str, TensorSpec], Callable[[], Tensor]] | None,
) -> Callable[..., Any]:
    """`launch` takes packed arguments, of the `declared` shapes. The result takes the op's own."""
    places = {name: place for place, name in enumerate(request.op.names)}
    packs = []
    for slot, spec in declared.items():
        pack, names = _pack_of(request, slot, spec, may_keep=allocator is None)
        packs.append((places[slot], pack, [places[name] for name in names]))

    def launch_packed(*arguments: Any) -> Any:
        passed = list(arguments)
        for place, pack, sources in packs:
            passed[place] = pack(*[arguments[source] for source in sources])
        return launch(*passed)

    def launch_checked(*arguments: Any) -> Any:
        """The packed arguments get guard bands too, and must come back unchanged, since they may be used again."""
        assert allocator is not None
        passed, originals = list(arguments), {}
        for (slot, spec), (place, pack, sources) in zip(declared.items(), packs, strict=True):
            originals[slot] = pack(*[arguments[source] for source in sources])
            passed[place] = allocator(f"the packed {slot}", spec)().copy_(originals[slot])
        results = launch(*passed)
        for slot, original in originals.items():
            if not torch.equal(bits(passed[places[slot]]), bits(original)):
                raise WrongResultError(f"changed the packed {slot}")
        return results

    return launch_packed if allocator is None else launch_checked


def _pack_of(request: Request, slot: str, declared: TensorSpec, may_keep: bool) -> tuple[Pack, list[str]]:
    op, workload, callback = request.op, request.workload, request.template.packs[slot]
    offered = {**op.facts(workload), "device": request.device, **request.knobs}
    parameters = parameters_of(callback)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    asked = [name for name in offered if takes_all or any(each.name == name for each in parameters)]
    names = [name for name in asked if name in workload.present or name in workload.scalars]
    fixed = {name: offered[name] for name in asked if name not in names}
    if not names:
        raise DefinitionError(f"{request.template.name}: the callback that packs {slot} names no tensor")

    def pack(*values: Any) -> Tensor:
        real = (each.detach() if isinstance(each, Tensor) else each for each in values)
        with torch_private.without_autocast():
            packed = call_by_name(callback, fixed | dict(zip(names, real, strict=True)))
        return _as_declared(packed, declared, request.device.torch, f"{request.template.name}: the packed {slot}")

    if not (may_keep and set(names) <= set(op.constants)):
        return pack, names
    facts = [repr(each) if isinstance(each, Workload) else each for each in fixed.values()]
    key = callback, request.device, declared, digest([facts, [workload.present[name] for name in names]])
    return _constant_packs.setdefault(key, _ConstantPack(pack, request.device.kind == "cuda")), names


def _as_declared(packed: Any, declared: TensorSpec, device: torch.device, name: str) -> Tensor:
    """A kernel on a CPU checks nothing."""
    if not isinstance(packed, Tensor) or packed.device != device:
        raise DefinitionError(f"{name} must be a tensor on {device}, not {getattr(packed, 'device', type(packed))}")
    spec = TensorSpec.of(packed, packed.data_ptr())
    if not can_view(spec.packed(), declared):
        raise MismatchError(f"{name} is {spec.packed().to_json()}, and the kernel declares {declared.to_json()}")
    if spec != spec.packed() or packed.is_neg() or packed.is_conj():
        packed = spec.packed().empty(device).copy_(packed)
    return packed.view(declared.shape).view(declared.torch_dtype)
