"""The options of a tuning run: the keys under a manifest's `tuning`, which are also flags of `autotune tune`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, ValidationError

from ..core.errors import ArgumentError
from .validation import Model, cause

Sampler = Literal["model", "tpe", "random", "grid"]
SAMPLERS: tuple[str, ...] = get_args(Sampler)
Count = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, lt=1e9, allow_inf_nan=False)]


class TuningKeys(Model, title="tuning"):
    """How to search. Flags override these."""

    trials: Count = Field(default=64, description="The most trials per workload, in total over resumed runs.")
    seed: int = Field(default=0, ge=0, lt=2**31, description="Seeds the sampler.")
    sampler: Sampler = Field(default="model", description="What chooses the configs to try.")
    early_stop: bool = Field(default=True, description="Stop at the floor, or when nothing improves.")
    warm_start: bool = Field(default=True, description="Learn from the nearest tuned workloads.")
    time_limit: Seconds | None = Field(default=None, description="Seconds for the whole run; the best so far is kept.")
    timeout: Seconds = Field(default=30.0, description="Seconds for one run of a kernel.")
    build_timeout: Seconds = Field(default=300.0, description="Seconds for one step of a build.")
    jobs: Count | None = Field(default=None, description="Parallel builds. By default about one per core.")


class TuningOptions(TuningKeys):
    """`force` is no key of a manifest, where it would make every run search again."""

    force: bool = Field(default=False, description="Search afresh. The stored winner stays unless it is beaten.")

    @classmethod
    def merged(cls, *sources: Mapping[str, Any]) -> TuningOptions:
        """Later sources win, and None means not given. Raises `ArgumentError`."""
        try:
            return cls(**{name: value for source in sources for name, value in source.items() if value is not None})
        except ValidationError as error:
            raise ArgumentError("\n".join(cause(str(each["loc"][0]), each) for each in error.errors())) from None
