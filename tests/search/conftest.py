"""Synthetic spaces and timings, and a driver that uses a search as the tuner does."""

import math
import random
from collections import deque

import pytest

from autotune.core.space import Branch, Space, config_key
from autotune.search import Observation


class Reduction:
    """A made-up per-channel reduction with four strategies, whose best config moves with the shape."""

    def __init__(self, channels, side, family=0):
        self.channels, self.side, self.family = channels, side, family
        self.length = 32 * side * side
        common = {"threads": [64, 128, 256, 512, 1024], "vector": [1, 2, 4, 8]}

        def aligned(config):
            return self.length % (config["vector"] * 16) == 0

        def fits_registers(config):
            return aligned(config) and self.length / config["threads"] <= 64

        self.space = Space(
            [
                Branch({"strategy": ["block"], **common, "unroll": [1, 2, 4, 8]}, aligned),
                Branch({"strategy": ["split"], **common, "splits": [2, 4, 8, 16, 32], "unroll": [1, 4]}, aligned),
                Branch({"strategy": ["resident"], **common, "shuffle": [False, True]}, fits_registers),
                Branch({"strategy": ["warp"], "vector": common["vector"], "rows": [1, 2, 4, 8]}, aligned),
            ]
        )

    def distance(self, other):
        return abs(math.log2(self.channels / other.channels)) + 2 * abs(math.log2(self.side / other.side))

    def time_us(self, config):
        strategy, vector, unroll = config["strategy"], config["vector"], config.get("unroll", 4)
        splits, rows = config.get("splits", 1), config.get("rows", 1)
        threads = config.get("threads", 32 * rows)
        blocks = self.channels * splits / rows
        bytes_in_flight = min(blocks * threads, 132 * 2048) * vector * 2 * unroll**0.5
        bandwidth = 2.6e6 * min(1, blocks / 132) ** 0.7 / (1 + 4e5 / bytes_in_flight)
        passes = 2 if strategy == "resident" else 3
        idle = 1 + threads * vector * unroll * splits / rows / self.length / 8
        waves = math.ceil(blocks * threads / (132 * 2048))
        reduce = waves * math.log2(threads) * (0.05 if config.get("shuffle", True) else 0.08)
        time = 2 * self.channels * self.length * passes / bandwidth * idle + reduce + (4 if splits > 1 else 2)
        key = config_key(config)
        quirk = random.Random(f"{self.family}{key}").gauss(0, 0.02)
        return time * math.exp(quirk + random.Random(f"{self.channels}{self.side}{key}").gauss(0, 0.007))


def run_search(search, time_us, *, lag=0, noise=0.0, seed=0):
    """Run to the end, leaving up to `lag` results pending at each ask. Returns the observations."""
    rng = random.Random(seed)
    pending, seen = deque(), []
    while pending or search.stop_reason is None:
        asked = search.ask(128)
        assert asked or pending
        pending.extend(asked)
        for _ in range(len(pending) - lag if asked else 1):
            config = pending.popleft()
            time = time_us(config)
            seen.append(Observation(config, time and time * math.exp(rng.gauss(0, noise))))
            search.tell(config, seen[-1].time_us)
    return seen


@pytest.fixture
def run():
    return run_search


@pytest.fixture
def reduction():
    return Reduction
