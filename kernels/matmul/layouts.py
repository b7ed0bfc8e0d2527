"""Which arguments a strategy cannot read where they lie, and the layouts into which they are copied for it."""

from __future__ import annotations

from autotune import TensorSpec, Workload

from .problem import ROLES, VECTOR_BYTES, Matrix, Vector, output_of, readers_of, round_up


def _padded(shape: tuple[int, ...], dtype: str, unit: int, transposed: bool = False) -> TensorSpec:
    if transposed and len(shape) == 2:
        return TensorSpec(shape, dtype, (1, round_up(shape[0], unit)))
    return TensorSpec(shape, dtype, TensorSpec((*shape[:-1], round_up(shape[-1], unit)), dtype).element_strides)


def _copies(workload: Workload, align: int, unit: int = 1, by_depth: bool = False) -> dict[str, TensorSpec]:
    """Tensors start at multiples of `align` bytes, and their runs are multiples of `unit` elements apart.

    With `by_depth`, the runs of both operands lie along the reduced dimension.
    """
    (left, right, addend), out = ROLES[workload.op], output_of(workload)
    readers, wanted = dict(zip(ROLES[workload.op], readers_of(workload.op, workload.present), strict=True)), {}

    def serves(name: str, transposed: bool, unit: int) -> bool:
        reader = readers[name]
        if not isinstance(reader, Matrix) or reader.transposed != transposed:
            return False
        return workload[name].align >= align and reader.pitch % unit == 0

    for name in (left, right):
        reader = readers[name]
        transposed = name == right if by_depth else isinstance(reader, Matrix) and reader.transposed
        if not serves(name, transposed, unit):
            is_weight = workload.op == "linear" and name == right  # which is given transposed
            wanted[name] = _padded(workload[name].shape, out.dtype, unit, transposed != is_weight)
    spec, reader = workload.tensors.get(addend), readers[addend]
    if spec and isinstance(reader, Vector):
        if spec.align < align or reader.down + reader.across > 1:
            wanted[addend] = spec.packed() if Vector.of(spec.packed(), out.shape) else out
    elif spec and not serves(addend, False, unit if out.shape[-1] % unit == 0 else 1):
        wanted[addend] = out
    return wanted


def on_cpu(workload: Workload) -> dict[str, TensorSpec]:
    return _copies(workload, 1)


def for_vectors(workload: Workload) -> dict[str, TensorSpec]:
    return _copies(workload, VECTOR_BYTES)


def for_tma(workload: Workload) -> dict[str, TensorSpec]:
    """TMA moves runs that start at whole vectors, and wgmma can transpose only 16-bit operands."""
    itemsize = output_of(workload).itemsize
    return _copies(workload, VECTOR_BYTES, max(VECTOR_BYTES // itemsize, 1), by_depth=itemsize == 4)
