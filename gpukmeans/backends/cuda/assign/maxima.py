"""What the tensor-core screen keeps of a row's scores: maxima, from which places follow.

Four neighbouring lanes, a row's *holders*, each get a quarter of its scores. To a holder, a place
has three coordinates: its tile, its *strip* of 32 places in the tile, and one of 8 *offsets* in the
strip. It keeps the highest score at each strip and at each offset, and the three best tiles. That
takes about two operations a score, where ranking them takes four, and it still tells

- the best place, which has the best coordinate of each kind;
- the second score, whose place differs from the best in some coordinate;
- *candidates* that include every place above a threshold: all combinations of coordinates above it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.assign.direct import merged_over_lanes, ranked
from gpukmeans.backends.cuda.assign.quantize_float16 import NEVER
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.ptx import (
    Pointer,
    from_partner,
    greater,
    lane,
    lesser,
    shifted,
)

HOLDERS, KEPT_TILES, STRIP, OFFSETS = 4, 3, 32, 8

# A holder lists its candidates as a word for each kept tile: from the top, the tile's number, a bit
# for each strip and a bit for each offset. The word is 0 if the tile has none.
TOO_MANY = 0xFFFFFFFF  # in place of a word: a tile that was not kept has candidates too

_STRIPS_AT = KEPT_TILES + 1  # after the kept tiles' maxima, and that of all other tiles


class Maxima(NamedTuple):
    scores: Pointer  # (rows, `MaximaOperations.size`) in registers
    tiles: Pointer  # (rows, KEPT_TILES) the first place of each


class MaximaOperations(NamedTuple):
    size: int
    clear: Callable[..., Any]
    enter: Callable[..., Any]
    own_top: Callable[..., Any]
    own_standing: Callable[..., Any]
    list_candidates: Callable[..., Any]


@helper
def place_in_tile(holder: int, strip: int, offset: int) -> int:
    return strip * STRIP + (offset >> 1) * 8 + holder * 2 + (offset & 1)


@cache
def maxima_operations(tile_centers: int, held_rows: int) -> MaximaOperations:
    """Lanes hold scores of 2 or 4 rows. A lane's *own* row is its number modulo that."""
    strips, tile_bits = tile_centers // STRIP, tile_centers.bit_length() - 1
    offsets_at = _STRIPS_AT + strips
    size = offsets_at + OFFSETS

    @helper
    def clear(maxima: Maxima) -> None:
        for row in range(held_rows):
            for i in range(size):
                maxima.scores[row * size + i] = NEVER
            for i in range(KEPT_TILES):
                maxima.tiles[row * KEPT_TILES + i] = 0

    @helper
    def enter_tile(scores: Pointer, tiles: Pointer, score: Any, tile: Any) -> None:
        for i in range(KEPT_TILES):
            wins, held = score > scores[i], tiles[i]
            tiles[i], tile = tile if wins else held, held if wins else tile
            scores[i], score = greater(scores[i], score), lesser(scores[i], score)
        scores[KEPT_TILES] = greater(scores[KEPT_TILES], score)

    @helper
    def enter_strip(scores: Pointer, sums: Pointer, strip: int) -> Any:
        top = sums[0]
        for offset in range(OFFSETS):
            score = sums[(offset >> 1) * 4 + (offset & 1)]
            scores[offsets_at + offset] = greater(scores[offsets_at + offset], score)
            top = greater(top, score) if offset else top
        scores[_STRIPS_AT + strip] = greater(scores[_STRIPS_AT + strip], top)
        return top

    @helper
    def enter(maxima: Maxima, sums: Pointer, first: Any, tops: Pointer) -> None:
        """Take in the tile that starts at `first`, and set each row's top score in it."""
        for row in range(held_rows):
            scores = shifted(maxima.scores, row * size)
            own = shifted(sums, (row >> 1) * tile_centers // 2 + (row & 1) * 2)
            top = enter_strip(scores, own, 0)
            for strip in range(1, strips):
                top = greater(top, enter_strip(scores, shifted(own, strip * STRIP // 2), strip))
            enter_tile(scores, shifted(maxima.tiles, row * KEPT_TILES), top, first)
            tops[row] = top

    @helper
    def exchanged(even: Any, odd: Any, mask: int) -> Any:
        """Of two rows' scores, the higher in this lane and its partner, for this lane's row."""
        kept, given = (odd, even) if lane() & mask else (even, odd)
        return greater(kept, from_partner(given, mask))

    @helper
    def own_top(tops: Pointer) -> Any:
        """The highest among the holders, for this lane's own row."""
        first = exchanged(tops[0], tops[1], 1)
        second = exchanged(tops[held_rows - 2], tops[held_rows - 1], 1) if held_rows > 2 else first
        return exchanged(first, second, 2)

    @helper
    def standing(scores: Pointer, tiles: Pointer) -> tuple[Any, Any, Any]:
        """As a finding of `sweep`, in which less is better."""
        strip = np.int32(0), -scores[_STRIPS_AT], -scores[1]
        for i in range(1, strips):
            strip = ranked(*strip, i, -scores[_STRIPS_AT + i])
        offset = np.int32(0), -scores[offsets_at], strip[2]
        for i in range(1, OFFSETS):
            offset = ranked(*offset, i, -scores[offsets_at + i])
        place = tiles[0] + place_in_tile(lane() & 3, strip[0], offset[0])
        return merged_over_lanes((np.int32(place), -scores[0], offset[2]), 2)

    @helper
    def own_standing(maxima: Maxima) -> tuple[Any, Any, Any]:
        """The own row's best place, and its two best scores. If those tie, the place may be a
        lower one that has neither.
        """
        own = standing(maxima.scores, maxima.tiles)
        for row in range(1, held_rows):
            found = standing(
                shifted(maxima.scores, row * size), shifted(maxima.tiles, row * KEPT_TILES)
            )
            own = found if lane() & (held_rows - 1) == row else own
        return own[0], -own[1], -own[2]

    @helper
    def list_candidates(maxima: Maxima, row: int, threshold: Any, words: Pointer) -> None:
        scores, coordinates = shifted(maxima.scores, row * size), np.uint32(0)
        for i in range(strips + OFFSETS):
            if scores[_STRIPS_AT + i] > threshold:
                bit = OFFSETS + i if i < strips else i - strips
                coordinates = np.uint32(coordinates | np.uint32(1 << bit))
        for i in range(KEPT_TILES):
            tile = np.uint32(maxima.tiles[row * KEPT_TILES + i]) >> np.uint32(tile_bits)
            word = np.uint32(tile << np.uint32(strips + OFFSETS) | coordinates)
            word = word if scores[i] > threshold else np.uint32(0)
            words[i] = word if i or scores[KEPT_TILES] <= threshold else np.uint32(TOO_MANY)

    return MaximaOperations(size, clear, enter, own_top, own_standing, list_candidates)
