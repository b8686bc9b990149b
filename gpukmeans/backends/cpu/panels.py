"""The screen for wide rows: dot products with panels of centres, a centre to each vector lane.

Near centres share a panel, consecutive panels form a group, and each row keeps a lower bound for
each group (Yinyang: Ding et al. 2015). A row whose label the bounds do not prove meets its own
group, which tightens its upper bound, and then the groups that still might hold a nearer centre.
Centres that the screen cannot rule out are the row's *candidates*; exact distances decide among them.
"""

from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.bounds import Frame, beaten, lowered, raised
from gpukmeans.backends.cpu.distances import measure_pairs
from gpukmeans.backends.cpu.encoding import (
    CENTER_LIMIT,
    CENTER_OFFSET,
    ERROR,
    EXTRA,
    SQUARE,
    STEP,
    Encoding,
    encode,
    encode_row,
)
from gpukmeans.backends.cpu.host import BYTE_PRODUCTS, DOUBLES, MANY_REGISTERS, SINGLES
from gpukmeans.backends.cpu.jit import helper, kernel, subroutine
from gpukmeans.backends.cpu.simd import (
    as_singles,
    bits,
    claimed,
    convert,
    dot_tile,
    fetch_add,
    least,
    load,
    load_part,
    lowest_bit,
    maximum,
    multiply_add,
    read,
    root,
    select,
    splat,
    store,
    store_part,
    write,
)
from gpukmeans.backends.cpu.source import Source
from gpukmeans.backends.cpu.sweep import FAR, ExactSpace, Job, exact_bounds, label_exactly, locate

PANEL = 2 * SINGLES
_TILE_ROWS = 8 if MANY_REGISTERS else 4
_CANDIDATES = 2 * PANEL  # a row with more than half as many left goes to the exact sweep
_HOPELESS = _CANDIDATES + 1
_single_tile = dot_tile(_TILE_ROWS, SINGLES, of_bytes=False)
_byte_tile = dot_tile(_TILE_ROWS, SINGLES, of_bytes=BYTE_PRODUCTS is not None)

SCREENED, RECHECKED = range(2)  # what `screen_wide` counts, in pairs of a row and a centre


class Panels(NamedTuple):
    """The encoded centres of b problems, each in its slot."""

    encoding: Encoding
    words: Any  # (b, panels, words, PANEL)
    facts: Any  # (b, panels, 4, PANEL); the EXTRA fact is the panel's largest error
    center_in: Any  # (b, slots), or -1
    slot_of: Any  # (b, k)
    group_of: Any  # (b, k)
    per_group: int  # panels


class EncodedRows(NamedTuple):
    words: Any  # n × stride, or room for a block
    facts: Any  # (n, 4), or room for a block
    is_cache: bool


class PanelSpace(NamedTuple):
    """One thread's room. A *member* is a row's position in the block."""

    unsure: Any  # members
    queued: Any  # (groups, block) members
    queue_sizes: Any  # (groups,)
    candidates: Any  # (block, _CANDIDATES) centres
    candidate_lows: Any  # their lower bounds
    candidate_counts: Any  # (block,)
    starts: Any
    dots: Any
    lows: Any
    spare: Any
    pair_rows: Any
    pair_centers: Any
    pair_distances: Any

    @classmethod
    def of(cls, block: int, width: int, groups: int) -> "PanelSpace":
        pairs = block * PANEL + DOUBLES
        return cls(
            np.empty(block, np.int32),
            np.empty((groups, block), np.int32),
            np.zeros(groups, np.int32),
            np.empty((block, _CANDIDATES), np.int32),
            np.empty((block, _CANDIDATES), np.float32),
            np.empty(block, np.int32),
            np.empty(_TILE_ROWS, np.int64),
            np.empty((_TILE_ROWS, PANEL), np.int32),
            np.empty(PANEL, np.float32),
            np.empty(width + SINGLES, np.int32),
            np.empty(pairs, np.int64),
            np.empty(pairs, np.int64),
            np.empty(pairs),
        )


@kernel
def pack_centers(
    queue: Any, centers: Source, changed: Any, frame: Frame, panels: Panels, vector: Any, spare: Any
) -> None:
    """Encode those of the (b × k, d) centres that have `changed`. A task is a panel."""
    encoding, k = panels.encoding, panels.slot_of.shape[1]
    for panel in claimed(queue):
        first, facts = panel // panels.words.shape[1] * k, panel * 4 * PANEL
        largest_error = np.float32(0)
        for lane in range(PANEL):
            center = read(panels.center_in, panel * PANEL + lane)
            if center < 0:
                write(panels.facts, facts + SQUARE * PANEL + lane, np.inf)
                continue
            if read(changed, first + center):
                square, step, error, _ = encode(
                    centers,
                    first + center,
                    frame,
                    encoding,
                    CENTER_LIMIT,
                    CENTER_OFFSET,
                    vector,
                    0,
                    spare,
                )
                write(panels.facts, facts + SQUARE * PANEL + lane, square)
                write(panels.facts, facts + STEP * PANEL + lane, -2 * step)
                write(panels.facts, facts + ERROR * PANEL + lane, error)
                for word in range(encoding.words):
                    at = (panel * encoding.words + word) * PANEL + lane
                    write(panels.words, at, read(vector, word))
            largest_error = max(largest_error, read(panels.facts, facts + ERROR * PANEL + lane))
        write(panels.facts, facts + EXTRA * PANEL, largest_error)


@helper
def _tighten(lower: Any, at: int, bound: Any) -> None:
    write(lower, at, min(read(lower, at), bound))


@helper
def _enqueue(space: PanelSpace, group: int, member: int) -> None:
    size = read(space.queue_sizes, group)
    write(space.queued, group * space.queued.shape[1] + size, member)
    write(space.queue_sizes, group, size + 1)


@helper
def _open_groups(job: Job, row: int, first: int, upper: Any) -> int:
    """As bits, the groups from `first` on that might hold a row's nearest centre."""
    size = min(SINGLES, job.lower.shape[2] - first)
    lower = load_part(job.lower, row * job.lower.shape[2] + first, size, SINGLES)
    return ~bits(beaten(lower, splat(upper, SINGLES))) & ((1 << size) - 1)


@helper
def _find_unsure(job: Job, problem: int, base: int, size: int, unsure: Any) -> int:
    """Age a block's bounds, and list the members whose label they no longer prove."""
    groups, listed = job.lower.shape[2], 0
    for member in range(size):
        row, is_open = base + member, 0
        upper = np.float32(np.inf)
        if not job.fresh:
            drift = read(job.drift, problem * job.drift.shape[1] + read(job.labels, row))
            upper = raised(read(job.upper, row), drift)
        write(job.upper, row, upper)
        for first in range(0, groups, SINGLES):
            at, count = row * groups + first, min(SINGLES, groups - first)
            lower = splat(np.float32(0), SINGLES)
            if not job.fresh:
                drifts = load_part(job.group_drift, problem * groups + first, count, SINGLES)
                lower = lowered(load_part(job.lower, at, count, SINGLES), drifts)
            store_part(job.lower, at, lower, count)
            is_open |= ~bits(beaten(lower, splat(upper, SINGLES))) & ((1 << count) - 1)
        write(unsure, listed, member)
        listed += is_open != 0
    return listed


@helper
def _prune(job: Job, panels: Panels, problem: int, row: int, member: int, space: PanelSpace) -> int:
    """Drop a row's beaten candidates into its lower bounds. Returns how many are left."""
    start, kept, upper = member * _CANDIDATES, 0, read(job.upper, row)
    for at in range(start, start + read(space.candidate_counts, member)):
        center, low = read(space.candidates, at), read(space.candidate_lows, at)
        if beaten(low, upper):
            group = read(panels.group_of, problem * job.centers.shape[1] + center)
            _tighten(job.lower, row * job.lower.shape[2] + group, low)
        else:
            write(space.candidates, start + kept, center)
            write(space.candidate_lows, start + kept, low)
            kept += 1
    return kept


@helper
def _take_candidates(
    job: Job,
    panels: Panels,
    panel: int,
    row: int,
    member: int,
    squares: Any,
    own: Any,
    space: PanelSpace,
) -> Any:
    """List a panel's centres that might be a row's nearest. Returns a lower bound on the others."""
    count = np.int64(read(space.candidate_counts, member))
    if count > PANEL:
        if count != _HOPELESS:
            count = _prune(job, panels, panel // panels.words.shape[1], row, member, space)
        if count > PANEL:
            write(space.candidate_counts, member, _HOPELESS)
            return np.float32(0)
    own_square, own_error = own
    centers, facts = load(panels.center_in, panel * PANEL, PANEL), panel * 4 * PANEL
    eligible = centers >= 0
    if job.excluded.size:
        eligible = eligible & (centers != read(job.excluded, row))
    squares = select(eligible, squares, np.inf)
    errors = load(panels.facts, facts + ERROR * PANEL, PANEL) + own_error
    lengths = load(panels.facts, facts + SQUARE * PANEL, PANEL) + own_square
    # `squares` were shrunk by one rounding error; the truth is within two above them.
    highs = raised(root(multiply_add(lengths, 2.5 * panels.encoding.square_error, squares)), errors)
    upper = min(read(job.upper, row), least(highs))
    write(job.upper, row, upper)
    lows = lowered(root(maximum(squares, 0)), errors)
    is_out = beaten(lows, splat(upper, PANEL))
    store(space.lows, 0, lows)
    pending = bits(eligible) & ~bits(is_out)
    while pending:
        lane, at = lowest_bit(pending), member * _CANDIDATES + count
        write(space.candidates, at, read(panels.center_in, panel * PANEL + lane))
        write(space.candidate_lows, at, read(space.lows, lane))
        pending &= pending - 1
        count += 1
    write(space.candidate_counts, member, count)
    return least(select(is_out, lows, FAR))


@subroutine
def _meet_groups(
    job: Job, panels: Panels, rows: EncodedRows, problem: int, first: int, space: PanelSpace
) -> int:
    """Screen each group against the members queued for it. Returns the number of pairs."""
    encoding, panel_count, groups = panels.encoding, panels.words.shape[1], job.lower.shape[2]
    base, first_slot = problem * job.labels.shape[1] + first, first if rows.is_cache else 0
    pairs = 0
    for group in range(groups):
        size, queued = read(space.queue_sizes, group), group * space.queued.shape[1]
        write(space.queue_sizes, group, 0)
        for i in range(size):
            write(job.lower, (base + read(space.queued, queued + i)) * groups + group, FAR)
        for own_panel in range(
            group * panels.per_group, min(panel_count, (group + 1) * panels.per_group)
        ):
            panel = problem * panel_count + own_panel
            words, facts = panel * encoding.words * PANEL, panel * 4 * PANEL
            panel_error = read(panels.facts, facts + EXTRA * PANEL)
            pairs += size * PANEL
            for tile in range(0, size, _TILE_ROWS):
                for i in range(_TILE_ROWS):
                    member = read(space.queued, queued + min(tile + i, size - 1))
                    write(space.starts, i, (first_slot + member) * encoding.stride)
                if encoding.coded:
                    _byte_tile(
                        rows.words, space.starts, panels.words, words, encoding.words, space.dots
                    )
                else:
                    _single_tile(
                        rows.words, space.starts, panels.words, words, encoding.words, space.dots
                    )

                for i in range(min(_TILE_ROWS, size - tile)):
                    member = read(space.queued, queued + tile + i)
                    row, own = base + member, 4 * (first_slot + member)
                    own_square, own_error = (
                        read(rows.facts, own + SQUARE),
                        read(rows.facts, own + ERROR),
                    )
                    dots = load(space.dots, i * PANEL, PANEL)
                    if encoding.coded:
                        dots -= np.int32(read(rows.facts, own + EXTRA)) * CENTER_OFFSET
                    products = convert(dots, np.float32) if encoding.coded else as_singles(dots)
                    steps = load(panels.facts, facts + STEP * PANEL, PANEL) * read(
                        rows.facts, own + STEP
                    )
                    lengths = load(panels.facts, facts + SQUARE * PANEL, PANEL) + own_square
                    squares = multiply_add(products, steps, lengths)
                    low = lowered(
                        np.sqrt(max(least(squares), np.float32(0))), own_error + panel_error
                    )
                    if not beaten(low, read(job.upper, row)):
                        low = _take_candidates(
                            job, panels, panel, row, member, squares, (own_square, own_error), space
                        )
                    _tighten(job.lower, row * groups + group, low)
    return pairs


@helper
def _decide_pairs(job: Job, panels: Panels, problem: int, pairs: int, space: PanelSpace) -> None:
    """Label the rows whose candidates have been measured. A row's pairs are consecutive."""
    start = 0
    while start < pairs:
        own_row, winner, stop = read(space.pair_rows, start), start, start + 1
        while stop < pairs and read(space.pair_rows, stop) == own_row:
            distance, best = read(space.pair_distances, stop), read(space.pair_distances, winner)
            is_first = read(space.pair_centers, stop) < read(space.pair_centers, winner)
            if distance < best or (distance == best and is_first):
                winner = stop
            stop += 1
        row = problem * job.labels.shape[1] + own_row
        for pair in range(start, stop):
            low, high = exact_bounds(load(space.pair_distances, pair, 1), job.frame)
            center = read(space.pair_centers, pair)
            if pair == winner:
                write(job.labels, row, center - problem * job.centers.shape[1])
                store(job.upper, row, high)
            else:
                _tighten(
                    job.lower, row * job.lower.shape[2] + read(panels.group_of, center), least(low)
                )
        start = stop


@helper
def _own_group(job: Job, panels: Panels, problem: int, row: int) -> int:
    if job.fresh:
        return 0
    return read(panels.group_of, problem * job.centers.shape[1] + read(job.labels, row))


@kernel
def screen_wide(
    queue: Any,
    source: Source,
    job: Job,
    exact: ExactSpace,
    space: PanelSpace,
    panels: Panels,
    rows: EncodedRows,
    counted: Any,
) -> None:
    k = job.centers.shape[1]
    for task in claimed(queue):
        problem, first, size = locate(job, task)
        base = problem * job.labels.shape[1] + first
        count = _find_unsure(job, problem, base, size, space.unsure)
        for i in range(count):
            member = read(space.unsure, i)
            if not rows.is_cache:
                encode_row(
                    source,
                    first + member,
                    job.frame,
                    panels.encoding,
                    rows.words,
                    rows.facts,
                    member,
                    space.spare,
                )
            write(space.candidate_counts, member, 0)
            _enqueue(space, _own_group(job, panels, problem, base + member), member)
        screened = _meet_groups(job, panels, rows, problem, first, space)

        for i in range(count if job.lower.shape[2] > 1 else 0):
            member = read(space.unsure, i)
            own_group, upper = (
                _own_group(job, panels, problem, base + member),
                read(job.upper, base + member),
            )
            for first_group in range(0, job.lower.shape[2], SINGLES):
                pending = _open_groups(job, base + member, first_group, upper)
                while pending:
                    group = first_group + lowest_bit(pending)
                    pending &= pending - 1
                    if group != own_group:
                        _enqueue(space, group, member)
        screened += _meet_groups(job, panels, rows, problem, first, space)

        pairs = hopeless = 0
        for i in range(count):
            member = read(space.unsure, i)
            left = np.int64(read(space.candidate_counts, member))
            if 1 < left < _HOPELESS:
                left = _prune(job, panels, problem, base + member, member, space)
            if left == 1:
                write(job.labels, base + member, read(space.candidates, member * _CANDIDATES))
            elif left > PANEL:
                write(exact.ids, hopeless, first + member)
                hopeless += 1
            else:
                for at in range(member * _CANDIDATES, member * _CANDIDATES + left):
                    write(space.pair_rows, pairs, first + member)
                    write(space.pair_centers, pairs, problem * k + read(space.candidates, at))
                    pairs += 1
        measure_pairs(
            source, space.pair_rows, job.centers, space.pair_centers, pairs, space.pair_distances, 0
        )
        _decide_pairs(job, panels, problem, pairs, space)
        label_exactly(source, job, problem, hopeless, exact)
        fetch_add(counted, SCREENED, screened)
        fetch_add(counted, RECHECKED, pairs + hopeless * k // 3)  # the sweep is that much faster
