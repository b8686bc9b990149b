"""Which rows a mini-batch holds: a closed-form rule of the row number, the same for any parts.

The rows are cut into *blocks* of `period` consecutive rows, and a batch takes one row of each
block. So every batch is a stratified sample, also of sorted rows, and `period` batches are one
pass. A hash of the block's number rotates the choice, so that a pattern that repeats every `period`
rows does not end up in one batch.
"""

from typing import Any, NamedTuple

Integer = Any  # an int64, or an array of them

SALTS = 1 << 32
_MIXER = 0x45D9F3B  # odd, and so small that no product leaves 63 bits


def row_in_block(block: Integer, slot: int, period: int, salt: int) -> Integer:
    """The row that batch `slot` takes. In the last block it can lie past the end of the table."""
    mixed = ((block ^ salt) & 0xFFFFFFFF) * _MIXER & 0xFFFFFFFF
    mixed = (mixed ^ (mixed >> 16)) * _MIXER & 0xFFFFFFFF
    return block * period + ((mixed >> 8) + slot) % period


SCALAR_RULES = (row_in_block,)  # what kernels compile


class Batch(NamedTuple):
    slot: int  # which of the `period` batches of a pass this is
    period: int
    salt: int  # seeds the hash; below `SALTS`

    def blocks(self, first_row: int, count: int) -> range:
        """The blocks whose row of this batch is among the `count` rows from `first_row` on."""
        first, last = first_row // self.period, (first_row + count - 1) // self.period
        first += row_in_block(first, *self) < first_row
        last -= row_in_block(last, *self) >= first_row + count
        return range(first, max(first, last + 1))

    def ids(self, xp: Any, first_row: int, count: int) -> Any:
        """This batch's rows among the `count` from `first_row` on, numbered from that row."""
        blocks = self.blocks(first_row, count)
        return row_in_block(xp.arange(blocks.start, blocks.stop, dtype=xp.int64), *self) - first_row
