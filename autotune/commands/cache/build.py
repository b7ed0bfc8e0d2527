"""`autotune cache build`: the native call path, and stored winners' binaries for a card that need not be present."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

from ...core.architectures import capability_of
from ...core.device import choose
from ...core.errors import ArgumentError
from ...manifest.options import TuningOptions
from ...runtime import native, settings
from ...store.files import require_writable
from ...store.winners import first_of
from ...workers.builds import Outcome, build_all, first_failure
from ...workers.pool import WorkerPool
from ..common import was_interrupted
from ..options import BuildOptions
from .drop_in import with_kernels
from .inventory import Stored, WinnerKernels, stored_winners
from .reports import CacheOutcome, Report
from .selection import opened


def build(options: BuildOptions, pool: WorkerPool) -> CacheOutcome:
    folder, selection = opened(options, may_be_new=True)
    winners, reports, to_do = [with_kernels(each, folder) for each in stored_winners(folder, selection)], [], []
    served: set[tuple[str, ...]] = set()
    for stored in _for_archs(winners, options.archs) if options.archs else winners:
        place, kernels = first_of(stored.path).parts[-3:], stored.kernels
        # Unless asked for, shipped winners count only for the devices of this machine.
        is_wanted = options.archs or selection.device or (kernels and kernels.here())
        if stored.shipped and (place in served or not is_wanted):
            continue
        if kernels is None or stored.status != "current":
            reports.append(Report.of(stored, "failed" if stored.template_fails else "skipped", stored.reason))
        elif (target := buildable(kernels)) is None:
            reports.append(Report.of(stored, "skipped", "it is for another processor; build it there"))
        else:
            served.add(place)
            reports.append(Report.of(stored, "skipped", "interrupted"))
            to_do.append((target.unbuilt(), reports[-1]))
    if requests := [request for unbuilt, _ in to_do for request in unbuilt]:
        require_writable(folder)
    outcomes: dict[Hashable, Outcome] = {}

    def build_everything() -> None:
        with native.building_into(folder) if settings.current().allow_native else nullcontext():
            build_all(pool, requests, folder, outcomes, TuningOptions(jobs=options.jobs))

    interrupted = was_interrupted(build_everything)
    for unbuilt, report in to_do:
        if cause := first_failure(unbuilt, outcomes):
            report.status, report.reason = "failed", cause
        elif all(request.name in outcomes for request in unbuilt):
            report.status, report.reason = "built" if unbuilt else "cached", None
    return CacheOutcome(reports, ("failed",), interrupted)


def buildable(kernels: WinnerKernels) -> WinnerKernels | None:
    """CPU kernels are built with -march=native, so one must never be stored under another instruction set's key."""
    if kernels.device.kind == "cuda":
        return kernels
    return kernels.here() or (kernels if kernels.device.arch == choose("cpu").arch else None)


def _for_archs(winners: Sequence[Stored], archs: Sequence[str]) -> list[Stored]:
    """A winner holds for the card that it was timed on, so an architecture selects winners and retargets none."""
    cards = {each: str(each.winner.device["arch"]) for each in winners if each.winner}
    cards = {each: arch for each, arch in cards.items() if arch.startswith("sm_")}
    wanted = {capability_of(arch): arch for arch in archs}
    for capability, arch in wanted.items():
        if capability not in map(capability_of, cards.values()):
            known = ", ".join(sorted(set(cards.values())))
            others = f"the selected winners are for {known}" if known else "no selected winner is for a card"
            raise ArgumentError(f"no winner is for {arch}: {others}; tune on such a card, and import its winners")
    return [each for each, arch in cards.items() if capability_of(arch) in wanted]
