"""The scales, zero points and sums that a CPU thread holds."""

import tilelang.language as T
from tilelang.language.meta import inline

from ...pieces.buffers import opaque, zeros
from ...pieces.signatures import ABSENT
from ...pieces.types import Buffer, Index
from ..formulas import Formulas, Parameters


class Channels:
    """The parameters and sums of each place in a piece. They are replaced only when a piece meets other channels.

    The sums then go to `totals`, which has two for each channel. Only a learnable backward op has any.
    """

    def __init__(self, formulas: Formulas, length: int, totals: Buffer = ABSENT) -> None:
        problem = formulas.problem
        self.problem, self.formulas, self.length, self.totals = problem, formulas, length, totals
        self.held = [zeros(1 if problem.one_channel else length, "float32") for _ in range(3)]
        self.sums = [zeros(length, "float64") for _ in range(2 * problem.reduces)]
        self.phase = zeros(1, "int64")  # where in the period the held piece starts
        self.stretch, self.fetched = [zeros(1, "int64") for _ in range(3)], zeros(3, "float32")

    def __getitem__(self, place: Index) -> Parameters:
        return [each[0 if self.problem.one_channel else place] for each in self.held]

    @inline
    def _by_channel(self, drains: bool) -> None:
        """Fills or drains each stretch of the held piece that is in one channel."""
        problem = self.problem
        start, size, channel = self.stretch
        start[0] = T.int64(0)
        channel[0] = self.phase[0] // problem.inner
        size[0] = problem.inner - self.phase[0] % problem.inner
        while start[0] < self.length:
            if size[0] > self.length - start[0]:  # not T.min, whose operands the C target reuses after they change
                size[0] = self.length - start[0]
            if drains:
                self._drain(channel[0], start[0], size[0])
            else:
                self._fill(channel[0], start[0], size[0])
            start[0] += size[0]
            size[0] = T.cast(problem.inner, "int64")
            channel[0] = T.Select(channel[0] + 1 == problem.channels, T.int64(0), channel[0] + 1)

    @inline
    def _fill(self, channel: Index, start: Index, size: Index) -> None:
        for row, value in enumerate(self.formulas.parameters(channel)):
            self.fetched[row] = value
        for place in T.serial(size):
            for row, held in enumerate(self.held):
                held[start + place] = self.fetched[row]

    @inline
    def _drain(self, channel: Index, start: Index, size: Index) -> None:
        for place in T.serial(size):
            for field, sums in enumerate(self.sums):
                self.totals[2 * channel + field] += sums[start + place]
                sums[start + place] = T.float64(0)

    @inline
    def begin(self) -> None:
        """Holds the parameters of the tensor's first piece."""
        if self.problem.one_channel:
            self._fill(0, 0, 1)
        else:
            self._by_channel(drains=False)

    @inline
    def flush(self) -> None:
        """Moves the sums to `totals`."""
        if self.problem.reduces:
            if self.problem.one_channel:
                self._drain(0, 0, self.length)
            else:
                self._by_channel(drains=True)

    @inline
    def move_to(self, first: Index) -> None:
        """Holds the parameters of the piece that starts at the element `first`."""
        if not self.problem.one_channel:
            phase = opaque(T.cast(first, "int64") % self.problem.period)
            offset = opaque(phase % self.problem.inner)
            # All pieces that lie within a channel are like the one at its start.
            alike = T.Select(offset + self.length <= self.problem.inner, phase - offset, phase)
            if alike != self.phase[0]:
                self.flush()
                self.phase[0] = alike
                self._by_channel(drains=False)
