"""Brings patches of images into shared memory, where a tap is only a shift of the address."""

from collections.abc import Sequence

import tilelang.language as T
from tilelang.language.meta import inline

from ....pieces.sizes import WARP, ceil_div
from ....pieces.types import Buffer, Expr, Index
from .halo_configs import Patch, Tiles
from .limits import BLOCK
from .memory import divide, elements, kept, start_copy, store, within
from .warps import Fragments

_PLANES_AT_ONCE = 8  # that share one computation of an address


class Stream:
    """The patch of the tile in hand, and that of the next one, which is on its way."""

    def __init__(
        self,
        tiles: Tiles,
        patch: Patch,
        tensor: Buffer,
        first_channel: Index,
        thread: Expr,
        threads: int,
        room: int = 0,
    ) -> None:
        self.tiles, self.patch, self.images, self.tensor = tiles, patch, patch.images, tensor
        self.first_channel, self.thread, self.threads = first_channel, thread, threads
        self.room = room or patch.elements
        self.shared = T.alloc_shared((self.room + patch.arriving,), tiles.problem.dtype)

    def at(self, turn: Index, y: Index, x: Index) -> Index:
        """The address of a pixel of the patch."""
        start = turn % 2 * self.room if self.images.channels_last else 0
        return start + (y * self.patch.width + x + self.patch.lead) * self.patch.pitch

    def _wide(self, index: Index) -> Index:
        return kept(index, self.tiles.index_dtype)

    def _inside(self, y: Index, x: Index) -> Expr:
        return T.And(within(y, self.images.size[0]), within(x, self.images.size[1]))

    def _has(self, channel: Index) -> bool | Expr:
        whole = self.images.channels % self.patch.channels == 0
        return True if whole else self.first_channel + channel < self.images.channels

    @inline
    def request(self, tile: Index, turn: Index) -> None:
        patch, images = self.patch, self.images
        image, tile_y, tile_x = self.tiles.corner(tile)
        top, left = kept(tile_y - patch.padding[0]), kept(tile_x - patch.padding[1] - patch.lead)
        origin = self._wide(images.offset(self._wide(image), self._wide(self.first_channel), top, left))
        if images.channels_last:
            self._request_pixels(origin, top, left, turn)
        else:
            self._request_planes(origin, top, left)

    @inline
    def _request_pixels(self, origin: Index, top: Index, left: Index, turn: Index) -> None:
        """Row by row, so that a thread's addresses differ by constants."""
        patch, vectors = self.patch, self.patch.channels // 8
        count = patch.width * vectors
        for step in T.unroll(count // self.threads):
            for y in T.unroll(patch.size[0]):
                self._request_vector(origin, top, left, turn, y, step * self.threads + self.thread)
        rest = count % self.threads
        if rest:
            rows = self.threads // rest
            for step in T.unroll(ceil_div(patch.size[0], rows)):
                y = step * rows + self.thread // rest
                if T.And(self.thread < rows * rest, y < patch.size[0]):
                    self._request_vector(origin, top, left, turn, y, count - rest + self.thread % rest)

    @inline
    def _request_vector(self, origin: Index, top: Index, left: Index, turn: Index, y: Index, index: Index) -> None:
        vectors = self.patch.channels // 8
        x, channel = index // vectors, index % vectors * 8
        source = origin + self.images.offset(0, channel, self._wide(y), x)
        inside = T.And(self._inside(top + y, left + x), self._has(channel))
        start_copy(self.shared, self.at(turn, y, x) + channel, self.tensor, source, 8, inside)

    @inline
    def _request_planes(self, origin: Index, top: Index, left: Index) -> None:
        patch, vector = self.patch, self.images.vector
        across = patch.width // vector
        places = patch.size[0] * across
        count = places * (patch.channels // _PLANES_AT_ONCE)
        for step in T.unroll(ceil_div(count, self.threads), unroll_factor=1):
            item = step * self.threads + self.thread
            if item < count:
                group, place = divide(item, places)
                y, column = divide(place, across)
                first, x = group * _PLANES_AT_ONCE, column * vector
                source = self._wide(origin + self.images.offset(0, self._wide(first), y, x))
                for plane in T.unroll(_PLANES_AT_ONCE):
                    target = self.room + (first + plane) * patch.plane_pitch + place * vector
                    inside = T.And(self._inside(top + y, left + x), self._has(first + plane))
                    onward = self.images.offset(0, self._wide(plane), 0, 0)
                    start_copy(self.shared, target, self.tensor, source + onward, vector, inside)

    @inline
    def transpose(self) -> None:
        """Turns the planes that have arrived into pixels of channels. `ldmatrix` transposes as it loads."""
        patch, lane, warps = self.patch, self.thread % WARP, self.threads // WARP
        pieces = Fragments(self.tiles.problem.dtype, patch.channels // BLOCK, True, patch.plane_pitch, True)
        for step in T.unroll(ceil_div(patch.pixels // BLOCK, warps)):
            pixel = (step * warps + self.thread // WARP) * BLOCK
            if pixel < patch.pixels:
                for slot in T.unroll(patch.channels // BLOCK):
                    pieces.load(slot, self.shared, self.room + pieces.at(pixel, slot * BLOCK) + pieces.lane_start(lane))
                for pair in T.unroll(patch.channels // 4):
                    vector = (pixel + lane // 4 + pair % 2 * 8) * (patch.pitch // 2) + pair // 2 * 4 + lane % 4
                    store(self.shared, vector, 2, elements(pieces.values, pair * 2))


@T.macro
def request(streams: Sequence[Stream], tile: Index, turn: Index) -> None:
    for stream in streams:
        stream.request(tile, turn)
    T.ptx_commit_group()


@T.macro
def advance(streams: Sequence[Stream], following: Index, turn: Index) -> None:
    """Makes this turn's patches readable, and sends for those of the `following` tile."""
    T.ptx_wait_group(0)
    T.sync_threads()
    if not streams[0].images.channels_last:
        for stream in streams:
            stream.transpose()
        T.sync_threads()
    if following < streams[0].tiles.count:
        request(streams, following, turn + 1)
