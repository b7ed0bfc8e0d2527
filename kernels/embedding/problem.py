"""What a workload of any embedding op asks for, and whether the kernels can do it."""

from __future__ import annotations

from dataclasses import dataclass

from autotune import TensorSpec, Workload

from ..pieces.sizes import FLOATS

_MOST_LOOKUPS = 2**30  # positions are int32, with room to round up to a tile
_MOST_ROWS = 2**31 - 1024


def padding_row(padding_idx: int | None, rows: int) -> int:
    """Counted from the start; -1 if there is none, as in ATen."""
    return -1 if padding_idx is None else padding_idx + rows if padding_idx < 0 else padding_idx


@dataclass(frozen=True)
class Problem:
    """A table of `rows` by `dim`. A lookup is one element of `input`; how many there are is known only at run time."""

    tensors: dict[str, TensorSpec]
    rows: int
    dim: int
    dtype: str
    mode: str | None  # None: the op has no bags
    padding: int  # the row that gets no gradient and joins no bag, or -1
    include_last_offset: bool
    by_frequency: bool  # `scale_grad_by_freq`
    sparse: bool
    quant_max: int | None  # None: the op does not quantize

    @classmethod
    def of(cls, workload: Workload) -> Problem:
        tensors, statics = workload.present, workload.statics
        floats = tensors.get("weight") or tensors["grad_out"]
        rows = statics.get("num_weights", floats.shape[0])
        return cls(
            tensors,
            rows,
            floats.shape[1],
            floats.dtype,
            statics.get("mode", "sum" if "bag_of" in tensors else None),
            padding_row(statics.get("padding_idx"), rows),
            statics.get("include_last_offset", False),
            statics.get("scale_grad_by_freq", False),
            statics.get("sparse", False),
            statics.get("quant_max"),
        )

    @property
    def itemsize(self) -> int:
        return TensorSpec((), self.dtype).itemsize

    @property
    def index_dtype(self) -> str:
        return self.tensors["input"].dtype

    @property
    def table(self) -> TensorSpec:
        return self.tensors["weight"]

    @property
    def has_bags(self) -> bool:
        return self.mode is not None

    @property
    def weighted(self) -> bool:
        return "per_sample_weights" in self.tensors

    @property
    def scaled(self) -> bool:
        """Whether a lookup's share of its bag's gradient is other than 1."""
        return self.weighted or self.mode == "mean"

    @property
    def quantizes(self) -> bool:
        return self.quant_max is not None

    @property
    def has_scales(self) -> bool:
        """Whether the op is given each row's scale and zero point."""
        return "scale" in self.tensors

    @property
    def observes(self) -> bool:
        """Whether each row is quantized over its own range, with no stored scale."""
        return self.quantizes and not self.has_scales


def supported(workload: Workload) -> bool:
    problem = Problem.of(workload)
    return (
        problem.dtype in (("float32",) if problem.quantizes else FLOATS)
        and workload.statics.get("max_norm") is None
        and not (problem.by_frequency and (problem.has_bags or problem.sparse))
        and problem.rows <= _MOST_ROWS
        and all(spec.numel <= _MOST_LOOKUPS for name, spec in problem.tensors.items() if name in ("input", "offsets"))
    )


def layouts(workload: Workload) -> dict[str, TensorSpec]:
    """The table is read in place whatever its strides: a copy would cost more than any lookup."""
    return {name: spec.packed() for name, spec in workload.present.items() if name != "weight"}
