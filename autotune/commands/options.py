"""Each command's options, declared once. The command line's flags and `autotune.tune`'s arguments are made from these.

Nothing here imports PyTorch, so that `--help` is quick.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field, ValidationError

from ..core.errors import ArgumentError
from ..manifest.options import Count, Seconds, TuningKeys, TuningOptions
from ..manifest.validation import Model, cause

Given = TypeVar("Given", bound="Options")


@dataclass(frozen=True)
class Flag:
    """How a field is given on the command line, where that is not `--its-name`. No names make it an argument."""

    names: tuple[str, ...] = ()
    metavar: str | None = None


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else list(value) if hasattr(value, "__iter__") else value


Texts = Annotated[list[str], BeforeValidator(_as_list)]
Switch = Annotated[bool, BeforeValidator(bool)]
File = Annotated[Path, BeforeValidator(lambda value: Path(value) if isinstance(value, str | os.PathLike) else value)]
Files = Annotated[list[File], BeforeValidator(_as_list)]


class Options(Model):
    @classmethod
    def given(cls: type[Given], **values: Any) -> Given:
        """None means not given. Raises `ArgumentError`."""
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as error:
            raise ArgumentError("\n".join(cause(str(each["loc"][0]), each) for each in error.errors())) from None


class _InCache(Options):
    ops: Annotated[Texts, Flag(("--op",))] = Field(default=[], description="Only this op; may be repeated.")
    cache_dir: File | None = Field(default=None, description="The cache folder.")


class _Importing(Options):
    imports: Annotated[Texts, Flag(("--import",))] = Field(
        default=[], description="A file or module that defines ops; this runs its code. May be repeated."
    )


class ManifestOptions(_InCache):
    """Manifests, and which of their workloads are meant."""

    manifests: Annotated[Files, Flag()] = Field(description="Files of workloads, or folders of them.")
    tags: Annotated[Texts, Flag(("--tag",), "TAG")] = Field(
        default=[], description="Only rows with this tag; may be repeated."
    )
    match: Annotated[str | None, Flag(("-k",), "TEXT")] = Field(
        default=None, description="Only workloads whose id contains this text."
    )
    skip_unknown: Switch = Field(default=False, description="Leave out the ops that do not exist here.")


class RunOptions(ManifestOptions):
    device: Any = Field(default=None, description="cpu, cuda or cuda:N. By default CUDA where there is a card.")
    threads: Count | None = Field(default=None, description="CPU threads of a kernel. By default as many as PyTorch.")
    dry_run: Switch = Field(default=False, description="List the workloads, and build and run nothing.")


class TuneOptions(TuningOptions, RunOptions):
    device: Any = Field(
        default=None,
        description="cpu, cuda, cuda:N, several as in cuda:0,cuda:1, or all. By default CUDA where there is a card.",
    )
    export_studies: File | None = Field(default=None, description="Also write the studies to this SQLite file.")
    timeline: File | None = Field(default=None, description="Write what each process did to this Chrome trace.")
    ray: Annotated[str | None, Flag(("--ray",), "ADDRESS")] = Field(
        default=None, description="Tune on this Ray cluster. `local` starts one."
    )
    storage: Annotated[Any, Flag(("--storage",), "URL")] = Field(
        default=None, description="Share the studies in this database. Also AUTOTUNE_STORAGE."
    )
    progress: Switch = Field(default=True, exclude=True, description="Show the progress on stderr. It has no flag.")

    @property
    def overrides(self) -> dict[str, Any]:
        """What overrules the manifests' `tuning`, with None for what was not given."""
        return {
            name: getattr(self, name) if name in self.model_fields_set else None for name in TuningOptions.model_fields
        }


class BenchOptions(RunOptions):
    baselines: Annotated[Texts, Flag(("--baseline",))] = Field(
        default=[], description="eager or compile. By default both."
    )
    outputs: Annotated[Files, Flag(("--output", "-o"))] = Field(
        default=[], description="Also write a .json, .csv or .md file; may be repeated."
    )
    earlier: Annotated[File | None, Flag(("--compare",))] = Field(
        default=None, description="An earlier run's JSON. Exit 1 on a slowdown beyond noise."
    )


class CheckOptions(RunOptions):
    manifests: Annotated[Files, Flag()] = Field(default=[], description="Files of workloads, or folders of them.")
    calls: Annotated[Texts, Flag(("--call",), "CALL")] = Field(
        default=[],
        description="Of a tuned function, as in 'gemm.py:matmul(64, 64)'; may be repeated.",
    )
    archs: Annotated[Texts, Flag(("--arch",))] = Field(
        default=[], description="Build for such a card, as in sm_90a, which need not be here; may be repeated."
    )
    timeout: Seconds | None = Field(default=None, description=TuningKeys.model_fields["timeout"].description)
    build_timeout: Seconds | None = Field(
        default=None, description=TuningKeys.model_fields["build_timeout"].description
    )
    jobs: Count | None = Field(default=None, description=TuningKeys.model_fields["jobs"].description)

    @property
    def overrides(self) -> dict[str, Any]:
        return {"timeout": self.timeout, "build_timeout": self.build_timeout, "jobs": self.jobs}


class CacheOptions(_Importing, _InCache):
    device: str | None = Field(
        default=None, description="Only cpu, cuda, cuda:N, or devices with this in their name, as in h100."
    )


class StoredOptions(CacheOptions, ManifestOptions):
    manifests: Annotated[Files, Flag()] = Field(
        default=[], description="Only their workloads. By default the whole cache."
    )


class ShowOptions(StoredOptions):
    source: bool = Field(default=False, description="Also the winner's generated code. It is built if need be.")


class ReportOptions(StoredOptions):
    output: Annotated[File, Flag(("--output", "-o"))] = Field(
        default=Path("report.html"), description="The file to write."
    )
    bench: File | None = Field(
        default=None, description="The JSON of `autotune bench`, for torch.compile and the ceilings."
    )


class BuildOptions(CacheOptions):
    archs: Annotated[Texts, Flag(("--arch",))] = Field(
        default=[], description="Only winners for such cards, as in sm_90; may be repeated."
    )
    jobs: Count | None = Field(default=None, description=TuningKeys.model_fields["jobs"].description)


class PruneOptions(CacheOptions):
    stale: bool = Field(default=False, description="Also stale and rejected winners, and stale trials.")
    unused: bool = Field(default=False, description="Also the binaries that no winner needs.")
    everything: Annotated[bool, Flag(("--all",))] = Field(
        default=False, description="All that --op or --device selects, winners too."
    )
    dry_run: bool = Field(default=False, description="List the files, and delete nothing.")


class ExportOptions(CacheOptions):
    archive: Annotated[File | None, Flag()] = Field(default=None, description="A .tar.gz file.")
    winners: Annotated[File | None, Flag(("--winners",), "FOLDER")] = Field(
        default=None, description="Write only the winners, to the folder that an op names as `winners`."
    )
    python: Annotated[File | None, Flag(("--python",), "FILE")] = Field(
        default=None, description="Write a plain module that picks a config by sizes."
    )


class ImportOptions(CacheOptions):
    archive: Annotated[File, Flag()] = Field(description="A .tar.gz file.")
    binaries: bool = Field(default=False, description="Take its binaries too. Loading one runs its code.")


class RecordOptions(Options):
    command: Annotated[Texts, Flag()] = Field(description="The program and its arguments, after `--`.")
    output: Annotated[File, Flag(("--output", "-o"))] = Field(
        default=Path("workloads.yaml"), description="The manifest to write."
    )
    steps: Count | None = Field(default=None, description="Stop the program after this many steps.")
    patch: bool = Field(default=True, description="Patch the program's models, unless it calls `patch` itself.")
    profile: bool = Field(default=True, description="Measure the share of a step's time that the ops cover.")
    tensors: bool = Field(default=False, description="Also save the tensors of each workload's first call, to tune on.")
    tune: bool = Field(default=False, description="Then tune the manifest.")
    time_limit: Seconds | None = Field(default=None, description="Seconds for that tuning. It implies --tune.")


class ScriptOptions(Options):
    command: Annotated[Texts, Flag()] = Field(description="The program and its arguments, after `--`.")
    cache_dir: File | None = Field(default=None, description="The cache folder.")
    patch: bool = Field(default=False, description="Also patch the program's models, unless it calls `patch` itself.")
    trials: Count | None = Field(default=None, description="The most configs to try for a call. By default 64.")
    force: bool = Field(default=False, description=TuningOptions.model_fields["force"].description)


class OpsOptions(_Importing):
    as_schema: Annotated[bool, Flag(("--schema",))] = Field(
        default=False, description="Print the JSON Schema of their manifests instead."
    )
