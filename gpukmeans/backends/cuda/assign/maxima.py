"""Reduce a row's scores to a few maxima, from which its best centres can be recovered.

A *quad* of four neighbouring lanes shares a row, and each lane gets a quarter of its scores. Within
a lane, a place has three coordinates: its tile, its *strip* of 32 places in the tile, and one of 8
*offsets* in the strip. The lane keeps the highest score for each strip and for each offset, and the
three best tiles. That takes about two operations a score, where tracking the top two directly takes
four. The maxima still give

- the best place, which has the best coordinate of each kind;
- the second best score, since its place differs from the best in some coordinate;
- *candidates* that include every place above a threshold: all combinations of coordinates above it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.cuda.assign import top2
from gpukmeans.backends.cuda.assign.quantize_float16 import NO_SCORE
from gpukmeans.backends.cuda.runtime import ptx
from gpukmeans.backends.cuda.runtime.compiler import helper
from gpukmeans.backends.cuda.runtime.pointers import Pointer, shifted
from gpukmeans.backends.cuda.runtime.threads import lane

QUAD = 4  # lanes that share a row, as the layout of `mma` dictates
STRIP = 32  # consecutive places
OFFSETS = STRIP // QUAD  # the places of a strip that one lane holds
KEPT_TILES = 3  # each costs two registers for each row; an estimate

# A lane lists its candidates in one word for each kept tile. From the top, the word holds the
# tile's number, a bit for each strip and a bit for each offset. It is 0 if the tile has none.
TOO_MANY = 0xFFFFFFFF  # replaces a word if a tile that was not kept has candidates too

# A row's scores are the maxima of the kept tiles, of all other tiles, of strips and of offsets.
_STRIPS_AT = KEPT_TILES + 1


class Maxima(NamedTuple):
    scores: Pointer  # (rows, `MaximaOperations.size`) in registers
    tiles: Pointer  # (rows, KEPT_TILES) the first place of each kept tile


class MaximaOperations(NamedTuple):
    size: int
    clear: Callable[..., Any]
    update_maxima: Callable[..., Any]
    own_top: Callable[..., Any]
    own_top2: Callable[..., Any]
    list_candidates: Callable[..., Any]


@helper
def place_in_tile(quad_lane: int, strip: int, offset: int) -> int:
    return strip * STRIP + (offset >> 1) * 8 + quad_lane * 2 + (offset & 1)


@cache
def maxima_operations(tile_centers: int, held_rows: int) -> MaximaOperations:
    """The device functions for lanes that hold scores of 2 or 4 rows.

    Each lane finishes one of those, its *own* row, whose index is the lane modulo `held_rows`.
    """
    strips, tile_bits = tile_centers // STRIP, tile_centers.bit_length() - 1
    offsets_at = _STRIPS_AT + strips
    size = offsets_at + OFFSETS

    @helper
    def clear(maxima: Maxima) -> None:
        for row in range(held_rows):
            for i in range(size):
                maxima.scores[row * size + i] = NO_SCORE
            for i in range(KEPT_TILES):
                maxima.tiles[row * KEPT_TILES + i] = 0

    @helper
    def enter_tile(scores: Pointer, tiles: Pointer, score: Any, tile: Any) -> None:
        for i in range(KEPT_TILES):
            wins, held = score > scores[i], tiles[i]
            tiles[i], tile = tile if wins else held, held if wins else tile
            scores[i], score = ptx.fmax(scores[i], score), ptx.fmin(scores[i], score)
        scores[KEPT_TILES] = ptx.fmax(scores[KEPT_TILES], score)

    @helper
    def enter_strip(scores: Pointer, sums: Pointer, strip: int) -> Any:
        top = sums[0]
        for offset in range(OFFSETS):
            score = sums[(offset >> 1) * 4 + (offset & 1)]
            scores[offsets_at + offset] = ptx.fmax(scores[offsets_at + offset], score)
            top = ptx.fmax(top, score) if offset else top
        scores[_STRIPS_AT + strip] = ptx.fmax(scores[_STRIPS_AT + strip], top)
        return top

    @helper
    def update_maxima(maxima: Maxima, sums: Pointer, first: Any, tops: Pointer) -> None:
        """Add the scores of the tile that starts at `first`. `tops` gets each row's highest."""
        for row in range(held_rows):
            scores = shifted(maxima.scores, row * size)
            own = shifted(sums, (row >> 1) * tile_centers // 2 + (row & 1) * 2)
            top = enter_strip(scores, own, 0)
            for strip in range(1, strips):
                top = ptx.fmax(top, enter_strip(scores, shifted(own, strip * STRIP // 2), strip))
            enter_tile(scores, shifted(maxima.tiles, row * KEPT_TILES), top, first)
            tops[row] = top

    @helper
    def exchange(even: Any, odd: Any, mask: int) -> Any:
        """Swap one of two rows' scores with the lane that `mask` selects, and keep the higher."""
        kept, given = (odd, even) if lane() & mask else (even, odd)
        return ptx.fmax(kept, ptx.shuffle_xor(given, mask))

    @helper
    def own_top(tops: Pointer) -> Any:
        """The highest score of this lane's own row in the whole quad."""
        first = exchange(tops[0], tops[1], 1)
        second = exchange(tops[held_rows - 2], tops[held_rows - 1], 1) if held_rows > 2 else first
        return exchange(first, second, 2)

    @helper
    def row_top2(scores: Pointer, tiles: Pointer) -> tuple[Any, Any, Any]:
        """A row's `Top2` in the whole quad. Scores are negated, because there less is better."""
        strip = np.int32(0), -scores[_STRIPS_AT], -scores[1]
        for i in range(1, strips):
            strip = top2.insert(*strip, i, -scores[_STRIPS_AT + i])
        offset = np.int32(0), -scores[offsets_at], strip[2]
        for i in range(1, OFFSETS):
            offset = top2.insert(*offset, i, -scores[offsets_at + i])
        place = tiles[0] + place_in_tile(lane() & 3, strip[0], offset[0])
        return top2.merge_lanes((np.int32(place), -scores[0], offset[2]), 2)

    @helper
    def own_top2(maxima: Maxima) -> tuple[Any, Any, Any]:
        """The best place of this lane's own row, and its two best scores.

        If the scores tie, the place may be a lower one that has neither of them.
        """
        own = row_top2(maxima.scores, maxima.tiles)
        for row in range(1, held_rows):
            scores = shifted(maxima.scores, row * size)
            found = row_top2(scores, shifted(maxima.tiles, row * KEPT_TILES))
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

    return MaximaOperations(size, clear, update_maxima, own_top, own_top2, list_candidates)
