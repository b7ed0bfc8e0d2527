"""The jobs that a worker runs for a search. Each writes its own trials, so none is lost with the tuner."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..backends.request import Request
from ..checking.cases import checked_sizes
from ..checking.check import WrongResultError
from ..checking.checker import memory_of
from ..core.errors import AutotuneError, BuildError, MachineError, is_shortage
from ..core.space import Config
from ..runtime import kernels
from ..store.binaries import Binaries, Binary
from ..store.proofs import Proofs, Verdict
from ..store.trials import NO_PROGRAM, PASSING_FAULTS, Trial
from ..timing import timer as timing
from ..timing.summary import Summary
from .card import device_lock, watching_cores
from .station import Station, interleave, quick_time
from .task import Task

TORCH, ALONE = "torch", "alone"
_BROKEN_CARD = re.compile(
    r"ECC|NVLINK|DEVICES?_UNAVAILABLE|busy or unavailable|fallen off|SYSTEM_NOT_READY|COOPERATIVE_LAUNCH_TOO"
)
_PREPARATION_SECONDS = 900.0
_stations: dict[tuple[str, str, str | None], Station] = {}


class SpoiledError(Exception):
    """This process can no longer be trusted, and must be replaced."""


class Reporter:
    def __init__(self, connection: Connection, task: Any, logs: bool) -> None:
        self.connection, self.task, self.logs = connection, task, logs
        self.sound = True

    def send(self, kind: str, content: Any = None) -> None:
        self.connection.send((kind, content))

    def step(self, blamed: Sequence[int], seconds: float | None) -> None:
        self.send("step", (list(blamed), seconds))

    def running(self, index: int) -> None:
        self.step([index], self.task.timeout)

    def preparing(self) -> None:
        """A fault now is the workload's, and no config's."""
        self.step([], _PREPARATION_SECONDS)

    def trial(self, index: int, trial: Trial) -> None:
        if self.logs:
            self.task.log.append(trial)
        self.send("trial", (index, trial))

    @contextmanager
    def tolerating(self, problem: str) -> Iterator[None]:
        """Turn an error into a warning. It may have left a graph capture half done, so the worker is then replaced."""
        try:
            yield
        except Exception as error:
            self.sound = False
            self.send("warning", f"{problem}: {classify(error)[1]}")

    @contextmanager
    def blaming(self, station: Station, index: int, config: Config) -> Iterator[None]:
        """Turn an error into the config's failed trial."""
        self.running(index)
        binary = station.kernel(config).binary
        try:
            yield
        except Exception as error:
            status, message = classify(error)
            if kernels.is_refusal(message):
                station.binaries.discard(binary)
            self.trial(index, self.task.trial(config, binary, status, message=message))
            harmless = not error.strayed if isinstance(error, WrongResultError) else isinstance(error, AutotuneError)
            if not harmless:  # a CUDA error sticks to its context
                raise SpoiledError from error


def classify(error: BaseException) -> tuple[str, str]:
    lines = str(error).strip().splitlines()
    message = lines[0] if lines else ""
    if is_shortage(error):
        return "memory", f"out of memory or disk: {message[:300]}"
    if isinstance(error, WrongResultError):
        return "wrong", message
    if isinstance(error, MachineError) or kernels.is_refusal(str(error)) or _BROKEN_CARD.search(str(error)):
        return "machine", " ".join(str(error).split())[:1000]
    if isinstance(error, AutotuneError):
        return "build" if isinstance(error, BuildError) else "error", str(error)
    return "error", f"{type(error).__name__}: {message[:1000]}"


def build_and_store(
    report: Reporter, task: Task, requests: list[Request]
) -> Iterator[tuple[int, str, Binary | Exception]]:
    """The index of each request, its program, and its binary or its error. All are for `task`'s kind of device."""
    from ..backends import building

    def on_step(suspects: Sequence[Request]) -> None:
        report.step([requests.index(request) for request in suspects], task.build_timeout)

    binaries, missing = Binaries(task.cache_dir), []
    report.step([], None)
    # A compiler would disturb any tuner that is timing this CPU.
    with device_lock(task.device, shared=True) if task.device.kind == "cpu" else nullcontext():
        for index, request in enumerate(requests):
            on_step([request])
            program = NO_PROGRAM
            try:
                program = binaries.programs.of(request).program
                report.send("traced", (index, program))
                binary = binaries.find(request)
            except Exception as error:
                yield index, program, error
            else:
                if binary:
                    yield index, program, binary
                else:
                    missing.append(request)
        owners = {request.program: request for request in missing}
        for result in (
            building.build([*owners], lambda each: on_step([*map(owners.__getitem__, each)])) if missing else ()
        ):
            if isinstance(result, building.Failed):
                yield requests.index(owners[result.program]), result.program.key, result.error
            else:
                added = binaries.add(result.library, result.descriptors.values())
                for built, binary in zip(result.descriptors, added, strict=True):
                    yield requests.index(owners[built]), binary.program, binary


def build(report: Reporter, task: Task, configs: list[Config]) -> None:
    op = task.load_op()
    for index, program, result in build_and_store(report, task, [task.request(op, config) for config in configs]):
        if isinstance(result, Binary):
            report.send("built", (index, result))
        else:
            status, message = classify(result)
            status = status if status in PASSING_FAULTS else "build"
            report.trial(index, task.trial(configs[index], program, status, message=message))


@contextmanager
def station_for(report: Reporter, task: Task, makes_cases: bool = True) -> Iterator[Station]:
    """The workload's station, with the device to ourselves. Stations stay, since searches take turns."""
    op, device = task.load_op(), task.device
    report.step([], None)
    with device_lock(device):
        report.preparing()
        if device.kind == "cuda":
            torch.cuda.set_device(device.index)
            torch.backends.cudnn.benchmark = True
        else:
            torch.set_num_threads(device.units)
        key = (task.origin.file, task.workload.key, task.inputs)
        station = _stations.pop(key, None)
        if station is None or makes_cases:
            # Making a case takes many times its tensors: copies for a float64 reference, and its temporaries.
            needed = 12 * sum(spec.nbytes for spec in task.workload.present.values())
            _release_stations(memory_of(device) // 3 - needed)
        if station is None:
            station = Station(op, task.workload, device, task.cache_dir, task.inputs)
            report.send("floor", timing.floor_us(device, op.traffic(task.workload)))
        _stations[key] = station
        station.activate()
        yield station


def _release_stations(keep_bytes: int) -> None:
    """Drop those unused for longest."""
    while _stations and sum(station.size for station in _stations.values()) > keep_bytes:
        del _stations[next(iter(_stations))]
    if not torch.cuda.is_initialized():
        return
    if torch.cuda.memory_allocated() > keep_bytes:
        gc.collect()  # a station that failed a check lives on in a cycle through the traceback
    if not _stations and torch.cuda.memory_reserved() > keep_bytes:  # getting it back from the driver is slow
        timing.release_graph_memory()


def forget_station(task: Task) -> None:
    _stations.pop((task.origin.file, task.workload.key, task.inputs), None)


def _load(station: Station, configs: list[Config], binaries: Sequence[Binary]) -> None:
    for config, binary in zip(configs, binaries, strict=False):
        try:
            station.kernel(config, binary)
        except MachineError:
            station.binaries.discard(binary)  # so that the next run builds it again
            raise


def measure(report: Reporter, task: Task, configs: list[Config], binaries: list[Binary], best_us: float | None) -> None:
    with station_for(report, task, makes_cases=False) as station:
        _load(station, configs, binaries)
        for index, config in enumerate(configs):
            time_us, running = None, partial(report.running, index)
            with report.blaming(station, index, config):
                station.check_kept_cases(config, running)
                time_us = quick_time(station.sampler(config), best_us, running)
            if time_us is not None:
                report.trial(index, task.trial(config, binaries[index], "ok", round(time_us, 4)))
                best_us = min(best_us or time_us, time_us)


def passes_every_case(report: Reporter, station: Station, configs: list[Config]) -> bool:
    """Those that fail are reported as trials, and the others' proofs are stored."""
    failed: set[int] = set()

    def attempt(test: Callable[[int, Config], None]) -> None:
        for index, config in enumerate(configs):
            if index not in failed:
                failed.add(index)
                with report.blaming(station, index, config):
                    test(index, config)
                    failed.remove(index)
        report.preparing()

    attempt(lambda index, config: station.check_kept_cases(config, partial(report.running, index)))
    for case in station.other_cases():
        attempt(lambda index, config, case=case: station.check(config, case))  # type: ignore[misc]
        del case  # before the next one is made
    for config in (config for index, config in enumerate(configs) if index not in failed):
        task, request = report.task, station.request(config)
        sizes = checked_sizes(station.op, config, task.workload, task.device)
        Proofs(task.cache_dir, request, station.kernel(config).binary, task.reference).add(
            Verdict(station.tolerances, sizes)
        )
    return not failed


def finals(report: Reporter, task: Task, configs: list[Config], binaries: Sequence[Binary] = ()) -> None:
    """Check the finalists on every case and, if all pass, time them in turns with PyTorch."""
    with station_for(report, task) as station:
        _load(station, configs, binaries)
        if not passes_every_case(report, station, configs):
            return
        samplers: dict[int | str, timing.Sampler] = {}
        for index, config in enumerate(configs):
            with report.blaming(station, index, config):
                samplers[index] = station.sampler(config)
            if index not in samplers:
                return
        report.preparing()
        with report.tolerating(f"PyTorch cannot be timed on {task.workload.op}"):
            samplers[TORCH] = station.baseline_sampler(station.torch_call)
        with watching_cores(task.device, partial(report.send, "warning")):
            samples = interleave(
                samplers, lambda key: report.running(key) if isinstance(key, int) else report.preparing()
            )
        summaries: dict[Any, Summary] = {key: Summary.of(values) for key, values in samples.items()}
        if len(station.stopwatch.sets) > 1 and len(configs) > 1:
            lone = {index: station.lone_sampler(config) for index, config in enumerate(configs)}
            summaries |= {(ALONE, key): Summary.of(each) for key, each in interleave(lone, report.running).items()}
        report.send("finals", summaries)
        forget_station(task)
