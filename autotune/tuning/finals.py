"""The end of a study: which configs are timed again in turns, and which of them is stored as the winner."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from ..checking.agreement import MATCHES
from ..checking.cases import BETWEEN
from ..core.errors import warn_once
from ..core.space import Config, config_key
from ..core.text import headline
from ..core.versions import all_versions
from ..definition.tolerance import tolerances
from ..manifest.rows import as_row
from ..store.trials import PASSING_FAULTS, VERDICTS
from ..store.validity import fits, is_foreign
from ..store.winners import Winner
from ..timing.summary import Summary
from ..workers.events import Timed
from ..workers.task import Candidate
from .history import FAULTED, OUT_OF_TIME, SHARED, short_program
from .results import TuningResult
from .study import Study
from .target import Target

_FINALISTS = 5
_AS_GOOD = 1.03  # then a range of sizes takes its neighbour's config, and the two share a binary


def finalists(study: Study) -> list[Config]:
    """The fastest few, the fastest with no grid barrier, the default, and stored winners; none that failed."""
    target = study.target
    certain = (target.default, study.incumbent and study.incumbent.config)  # so these stand for their twins
    timed = [each for each in study.trials.values() if each.time_us]
    timed.sort(key=lambda each: (each.time_us, each.config not in certain))
    passed = [trial.config for trial in timed]
    distinct: dict[tuple[str, str], Config] = {}
    for trial in (each for each in timed if _may_win(target, each.config)):
        distinct.setdefault((trial.code, target.launch_of(trial.config)), trial.config)
    configs = list(distinct.values())[:_FINALISTS]
    configs += islice((config for config in passed if not _has_grid_barrier(target, config)), 1)
    configs += [config for config in passed if config == target.default]
    if study.incumbent:
        configs.append(study.incumbent.config)
    if not study.was_finished:
        configs += target.neighbours()
    if (winner := study.unconfirmed) and not _stays(target, winner) and (other := winner.runner_up):
        configs += [other] * fits(winner, other, target.op, target.workload, target.device)
    return list({config_key(config): config for config in configs if not study.failure_of(config)}.values())


def voters(study: Study, finalists: Sequence[Config]) -> list[Config]:
    """In a vote, the finalists are compared with every other config that has passed."""
    target, winner = study.target, study.incumbent
    if not (target.op.is_voted_on and finalists):
        return []
    configs = [trial.config for trial in study.trials.values() if trial.time_us and not study.was_finished]
    if winner:  # an earlier majority chose its finalists
        earlier = (each["config"] for each in winner.finalists)
        configs += [each for each in earlier if target.includes(each) and not study.failure_of(each)]
    return list({config_key(config): config for config in configs if config not in finalists}.values())


def store_winner(study: Study, candidates: Sequence[Candidate], timed: Timed, out_of_time: bool) -> TuningResult:
    target, incumbent = study.target, study.incumbent
    if study.unconfirmed and _stays(target, study.unconfirmed):
        return study.result("cached", study.unconfirmed)
    ranking = sorted(range(len(timed.kernels)), key=regrets(timed).__getitem__)
    place = _choose(study, [each.config for each in candidates], timed.judged, ranking)
    best, summary = candidates[place], timed.kernels[place]
    between_us = {key: each.time_us for key, each in timed.between.items()}
    if incumbent and _is_absent_by_chance(study, incumbent) and incumbent.time_us < summary.time_us:
        return study.result("tuned", incumbent)
    workload, inputs = target.workload, target.entry.inputs
    winner = Winner(
        workload=workload.to_json(),
        row=as_row(workload) | ({"inputs": inputs} if inputs else {}),
        device={"name": target.device.name, **target.device.to_json()},
        template=target.task.request(best.config).template.name,
        config=best.config,
        time_us=summary.time_us,
        interval_us=list(summary.interval_us),
        spread=summary.spread,
        torch_us=timed.baselines["eager"].time_us if timed.baselines else None,
        default_us=next(
            (timed.kernels[each].time_us for each in ranking if candidates[each].config == target.default), None
        ),
        finalists=[
            _describe_finalist(candidates[each], timed.kernels[each], timed.host_us, between_us.get(each))
            for each in ranking
        ],
        tolerances={name: list(each) for name, each in tolerances(target.op, workload).items()},
        reference_hash=target.task.reference,
        search=_describe_search(study, out_of_time) | {"check": timed.checks.get(place, MATCHES)},
        versions=all_versions(),
        tuned_at=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        origin=target.op.origin,
        torch_host_us=timed.host_us.get("eager"),
        torch_between_us=between_us.get("eager"),
    )
    target.save(winner, incumbent)
    if study.doubt:
        advice = "; if it needs special values, give it an inputs= generator of them" * (target.op.call is None)
        warn_once(
            f"{target.op.name} is checked on your values alone, since no config passes on generated ones "
            f"({study.doubt}){advice}"
        )
    return study.result("tuned", winner)


def _choose(study: Study, configs: Sequence[Config], times: Sequence[Summary], ranking: Sequence[int]) -> int:
    target, incumbent, neighbours = study.target, study.incumbent, study.target.neighbours()
    allowed = [each for each in ranking if _may_win(target, configs[each])]
    best = (allowed or ranking)[0]
    shared = (each for each in allowed if configs[each] in neighbours)
    best = next((each for each in shared if times[each].time_us <= _AS_GOOD * times[best].time_us), best)
    # A challenger must be clearly faster.
    defended = (each for each in ranking if incumbent and configs[each] == incumbent.config)
    return next((each for each in defended if times[each].interval_us[0] <= times[best].interval_us[1]), best)


def regrets(timed: Timed) -> list[float]:
    """How much slower than the best each finalist is: in a run of its own calls, or alone if that is worse.

    In a model a small kernel follows a different one, and so starts with none of its code or parameters in cache.
    """
    in_a_run = [each.time_us for each in timed.judged]
    extras = [lone.time_us - run.time_us for lone, run in zip(timed.alone or timed.kernels, timed.kernels, strict=True)]
    alone = [run + extra for run, extra in zip(in_a_run, extras, strict=True)]
    return [max(run - min(in_a_run), lone - min(alone)) for run, lone in zip(in_a_run, alone, strict=True)]


def no_winner(study: Study) -> TuningResult:
    """Every config has failed."""
    failure = study.incumbent and study.failure_of(study.incumbent.config)
    is_fair = study.target.task.tensors or (study.incumbent and study.incumbent.kept == "none")  # valid inputs
    if failure and failure.status in VERDICTS and failure.built_with and is_fair:
        reject_incumbent(study)
    failed = [trial for trial in study.trials.values() if trial.status != "ok"]
    if not failed:
        return study.result("failed", reason="no config of its space is valid for this workload")
    status, count = Counter(trial.status for trial in failed).most_common(1)[0]
    message, _ = Counter(headline(trial.message) for trial in failed if trial.status == status).most_common(1)[0]
    return study.result("failed", reason=f"all {len(failed)} configs failed, {count} with {status}: {message}")


def reject_incumbent(study: Study) -> None:
    if study.incumbent and not is_foreign(study.incumbent, study.target.op):
        study.target.winners.reject(study.incumbent)
        study.has_rejected = True


def _has_grid_barrier(target: Target, config: Config) -> bool:
    """Only its binary tells, so one that is no longer built counts as having none."""
    binary = target.binary(config)
    return bool(binary and binary.descriptor.get("grid_barrier"))


def _stays(target: Target, winner: Winner) -> bool:
    """A winner that only had to be built stays as it is, so that a later release can replace a shipped one."""
    return not (target.needs_new_check(winner) or target.is_rebuilt(winner))


def _may_win(target: Target, config: Config) -> bool:
    """A default that the manifest rules out is timed for comparison, and wins only if nothing else works."""
    return config in target.space or (config == target.default and not target.entry.overrides)


def _is_absent_by_chance(study: Study, winner: Winner) -> bool:
    """A time-out, a lack of memory or a broken compiler does not unseat a winner."""
    failure, target = study.failure_of(winner.config), study.target
    is_comparable = target.is_timed_alike(winner) and not target.needs_new_check(winner)
    return failure is not None and failure.status in PASSING_FAULTS and is_comparable


def _describe_finalist(
    candidate: Candidate, summary: Summary, host_us: Mapping[str, float], between_us: float | None
) -> dict[str, Any]:
    binary = candidate.binary
    measured_us = None if BETWEEN in candidate.left_out else between_us
    others = {"host_us": host_us.get(config_key(candidate.config)), "between_us": measured_us}
    return {
        "config": candidate.config,
        **asdict(summary),
        "program": binary.program,
        "built_with": binary.built_with,
        **({"sizes": candidate.sizes} if candidate.sizes else {}),
        "grid_barrier": bool(binary.descriptor.get("grid_barrier")),
        **({"launches": launches} if (launches := binary.descriptor.get("launches")) else {}),
        **{name: time for name, time in others.items() if time is not None},
    }


def _describe_search(study: Study, out_of_time: bool) -> dict[str, Any]:
    options, trials = study.target.options, study.trials.values()
    has_faulted = any(trial.status == "machine" for trial in trials)
    stop = OUT_OF_TIME if out_of_time else FAULTED if has_faulted else study.search.stop_reason
    search = {
        "budget": options.trials,
        "trials": len(trials),
        "stop": SHARED if study.is_sharing and not has_faulted else stop,
        "sampler": options.sampler,
        "seed": options.seed,
    }
    covered: dict[str, Any] = {
        "scope": study.target.scope,
        "programs": " ".join(sorted(set(map(short_program, trials)))),
    }
    covered |= {"given": study.target.task.timed_on or ""} if study.target.task.tensors else {}
    covered |= {} if study.target.op.call is None else {"call": study.target.op.call}
    return (study.incumbent.search if study.was_finished and study.incumbent else search) | covered
