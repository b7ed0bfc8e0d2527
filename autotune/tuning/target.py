"""What is to be tuned: a manifest's entry on one model of device, with its space and its places in the store."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..core.device import Device
from ..core.errors import AutotuneError
from ..core.space import Config, config_key
from ..core.workload import digest, doublings_apart
from ..definition.tolerance import tightened, tolerances
from ..manifest.entries import Entry
from ..manifest.options import TuningOptions
from ..store.binaries import Binaries, Binary
from ..store.files import Lock
from ..store.proofs import Proofs
from ..store.trials import NO_PROGRAM
from ..store.validity import by_owner, is_foreign, staleness
from ..store.winners import Winner, Winners
from ..workers.task import Task


class Target:
    def __init__(self, entry: Entry, device: Device, cache_dir: Path, options: TuningOptions) -> None:
        self.entry, self.device, self.cache_dir, self.options = entry, device, cache_dir, options
        self.op, self.workload = entry.op, entry.workload
        self.key = device.name, entry.workload.key
        self.task = Task.of(self.op, self.workload, device, cache_dir, entry.inputs, options.timeout)
        self.winners, self.binaries = Winners(cache_dir), Binaries(cache_dir)
        self.space = self.op.space(self.workload, device, entry.overrides)
        self.default = self.op.default_config(self.workload, device)
        self.built: dict[str, Binary] = {}  # by config
        self.leader: Target | None = None  # an equal workload of the run, which is searched for both
        if entry.tensors:
            self.task = self.task.on(entry.tensors, self.current_winner())

    @property
    def scope(self) -> str:
        """What a finished search has covered."""
        return digest([[(branch.knobs, branch.listed) for branch in self.space.branches], self.task.timed_on])

    def is_timed_alike(self, winner: Winner) -> bool:
        """Whether the user's own tensors, if either has any, are the same."""
        return winner.given == (self.task.timed_on if self.task.tensors else None)

    def follow_leader(self) -> None:
        """Takes its winner as it is now, and the one that serves without grid barriers."""
        if self.leader and (winner := self.leader.current_winner()):
            configs = {config_key(each): each for each in (winner.config, winner.runner_up) if each is not None}
            self.entry = replace(self.entry, shared=tuple(filter(self.includes, configs.values())))

    def includes(self, config: Config) -> bool:
        return config in self.space or config == self.default

    def program_of(self, config: Config) -> str | None:
        """None for a config that is no part of this search."""
        try:
            return self.binaries.programs.of(self.task.request(config)).program if self.includes(config) else None
        except AutotuneError:
            return NO_PROGRAM

    def launch_of(self, config: Config) -> str:
        """Configs with one program run alike unless this differs: its packs and run-time sizes may read knobs."""
        template = self.op.template_of(config, self.device.kind)
        return config_key(config) if template is None or template.packs or template.generic else ""

    def binary(self, config: Config) -> Binary | None:
        """This traces, so it is only for a config that has run: any other might hang or crash."""
        key, request = config_key(config), self.task.request(config)
        # A copy of this process may have traced a user's template to another program, which no call would ask for.
        is_doubtful = key in self.built and not request.template.is_built_in
        if is_doubtful and self.built[key].program != self.binaries.programs.of(request).program:
            del self.built[key]
        if key not in self.built and (found := self.binaries.find(request)):
            self.built[key] = found
        return self.built.get(key)

    def lock(self) -> Lock:
        return self.winners.lock(self.workload, self.device)

    def stored_winners(self) -> list[Winner]:
        return by_owner(self.winners, self.op, self.winners.find(self.workload, self.device))

    def neighbours(self) -> list[Config]:
        """The winners of the ranges of sizes beside its own."""
        sizes = self.workload.dynamic_sizes
        others = self.winners.in_all_ranges(self.workload, self.device) if sizes else []
        beside = (each for each in others if doublings_apart(each.sizes, sizes) == 1 and self.includes(each.config))
        return [each.config for each in beside if self.is_current(each)]

    def is_current(self, winner: Winner) -> bool:
        return not staleness(winner, self.task.request(winner.config), self.binaries.programs)

    def current_winner(self) -> Winner | None:
        return next(filter(self.is_current, self.stored_winners()), None)

    def needs_new_check(self, winner: Winner) -> bool:
        stricter = tightened(tolerances(self.op, self.workload), winner.tolerances)
        return stricter or winner.program is None or winner.reference_hash != self.task.reference

    def is_rebuilt(self, winner: Winner) -> bool:
        """Whether a header or the compiler is no longer the one with which it won."""
        if not self.winners.is_own(winner) or winner.program is None:
            return False
        if binary := self.binary(winner.config):
            return binary.built_with != (winner.finalist(winner.config) or {}).get("built_with")
        return bool(self.binaries.builds(self.binaries.key(self.task.request(winner.config))))

    def is_proved(self, winner: Winner) -> bool:
        request, binary = self.task.request(winner.config), self.binary(winner.config)
        return binary is not None and Proofs(self.cache_dir, request, binary, self.task.reference).prove(winner)

    def save(self, winner: Winner, incumbent: Winner | None) -> None:
        stored = [incumbent, *(each for each in self.winners.find(self.workload, self.device) if not each.origin)]
        replaced = (each for each in stored if each and self.winners.is_own(each) and not is_foreign(each, self.op))
        self.winners.save(self.workload, self.device, winner, next(replaced, None))
