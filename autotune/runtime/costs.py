"""Whether a tuned kernel or PyTorch costs a program less, counting the device, the host and the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.space import Config
from ..store.winners import Winner

# Estimates of host time, for what the finals cannot time.
_CALL_US = 15.0  # a call on CUDA, ours and PyTorch's alike, where a winner records none
_DETOUR_US = 5.0  # reaching PyTorch's op from our backward pass, and not from its own
_PYTHON_BACKWARD_US = 20.0  # a backward pass that runs in Python, which PyTorch's does not
_HOST_NOISE = 1.1  # host times are taken while compilers run


@dataclass(frozen=True)
class Cost:
    """In microseconds. A CPU's time is wall time, so there the host is part of the device."""

    device_us: float
    host_us: float = 0.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.device_us + other.device_us, self.host_us + other.host_us)

    def __sub__(self, other: Cost) -> Cost:
        return Cost(self.device_us - other.device_us, self.host_us - other.host_us)


@dataclass(frozen=True)
class Comparison:
    ours: Cost
    theirs: Cost

    @classmethod
    def of(cls, winner: Winner, config: Config, kind: str) -> Comparison | None:
        """None if PyTorch could not be timed."""
        if winner.torch_us is None:
            return None
        finalist = winner.finalist(config) or {}
        ours, theirs = finalist.get("host_us"), winner.torch_host_us
        if not isinstance(ours, int | float) or theirs is None:
            ours = theirs = _CALL_US if kind == "cuda" else 0.0
        times = [(winner.time_of(config), winner.torch_us)]
        if isinstance(between_us := finalist.get("between_us"), int | float) and winner.torch_between_us:
            times.append(((times[0][0] + between_us) / 2, (winner.torch_us + winner.torch_between_us) / 2))
        ours_us, theirs_us = max(times, key=lambda pair: pair[0] - pair[1])  # it must not lose over its range either
        return cls(Cost(ours_us, ours), Cost(theirs_us, theirs))

    def loss(self, rival: str = "PyTorch") -> str | None:
        """Why the rival should serve, if it should.

        The host queues work while the card runs it, so a step takes as long as the slower of the two. A kernel must not
        lose in a step that waits for the card, nor in one that is made of calls like this.
        """
        ours, theirs = self.ours, self.theirs
        if theirs.device_us < ours.device_us:
            return f"{rival} measured {theirs.device_us:.2f} µs, and the best config {ours.device_us:.2f} µs"
        if ours.host_us > _HOST_NOISE * max(theirs.host_us, theirs.device_us):
            return (
                f"the host sets the pace, and spends {theirs.host_us:.1f} µs on {rival}'s call "
                f"and {ours.host_us:.1f} µs on ours"
            )
        return None


def with_backward(forward: Comparison, backward: Sequence[Comparison | bool], kind: str, in_python: bool) -> Comparison:
    """Both passes. For a backward op that has no times, `backward` says whether PyTorch serves it.

    PyTorch's forward pass brings its own backward pass. Ours calls the backward ops, and each is served as any call is.
    """

    def on_host(time_us: float) -> Cost:
        return Cost(0, time_us) if kind == "cuda" else Cost(time_us)

    ours, theirs = forward.ours + on_host(_PYTHON_BACKWARD_US * in_python), forward.theirs
    for each in backward:
        if isinstance(each, bool):  # taken for a draw, of the forward pass's size
            kernel, own, is_torch = forward.theirs, forward.theirs, each
        else:
            # A baseline is called from Python, which PyTorch's backward pass is not.
            own = replace(each.theirs, host_us=min(each.theirs.host_us, forward.theirs.host_us))
            kernel, is_torch = each.ours, each.loss() is not None
        ours, theirs = ours + (own + on_host(_DETOUR_US) if is_torch else kernel), theirs + own
    return Comparison(ours, theirs)


def against_separate(fused: Comparison, kernels: Sequence[Comparison]) -> Comparison:
    """PyTorch's side of a fused op does all of the work. The separate kernels would take off it what they gain."""
    return Comparison(fused.ours, sum((each.ours - each.theirs for each in kernels), fused.theirs))
