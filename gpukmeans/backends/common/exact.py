"""Sums that do not depend on the order of their terms, and the division that makes means of them.

A term is cut at fixed powers of two into *limbs*. Each limb is a float64 that holds a small whole
multiple of its unit, so limbs add without rounding: in any order, by atomics, across machines, and
also when a term is taken out again. The idea is that of Rump, Ogita and Oishi's error-free vector
transformation (2008); the product is Dekker's (1971).

The functions on `Real` use operators only. They run on arrays, and both Numba targets compile them.
None may be compiled with fused multiply-add or reassociation.
"""

import math
from typing import Any, NamedTuple

Real = Any  # a float64, an array of them, or a SIMD vector of them

TINIEST = 5e-324
_LOWEST_EXPONENT = -1074


class Span(NamedTuple):
    """The bits that a set of numbers occupies: each is a multiple of 2**low and below 2**high."""

    low: int
    high: int

    @classmethod
    def of(cls, smallest: float, largest: float, precision: int) -> "Span":
        """For nonzero magnitudes between two limits, with `precision` significant bits."""
        if largest == 0:
            return ZEROS
        return cls(math.frexp(max(smallest, TINIEST))[1] - precision, math.frexp(largest)[1])

    def union(self, other: "Span") -> "Span":
        return Span(min(self.low, other.low), max(self.high, other.high))

    def times(self, other: "Span") -> "Span":
        return Span(self.low + other.low, self.high + other.high)


ONES = Span(0, 1)
ZEROS = Span(1024, _LOWEST_EXPONENT)  # the identity of `union`


def grid(span: Span, terms: int) -> list[float]:
    """One `split` constant for each limb, highest first, for exact sums of `terms` numbers."""
    bits = 51 - terms.bit_length()
    low = max(min(span.low, span.high - 1), _LOWEST_EXPONENT)
    limbs = max(1, -((low - span.high) // bits))
    return [math.ldexp(1.5, low + limb * bits + 52) for limb in reversed(range(limbs))]


def split(value: Real, constant: Real) -> tuple[Real, Real]:
    """The limb of `value` for one constant of a grid, and the rest, for the next constant."""
    limb = (value + constant) - constant
    return limb, value - limb


def two_sum(a: Real, b: Real) -> tuple[Real, Real]:
    """The rounded sum and its rounding error."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def veltkamp_split(value: Real) -> tuple[Real, Real]:
    """Two numbers of 26 bits whose sum is `value`."""
    spread = value * 134217729.0  # 2²⁷ + 1
    high = spread - (spread - value)
    return high, value - high


def two_product(a: Real, b: Real) -> tuple[Real, Real]:
    """The rounded product and its rounding error."""
    product = a * b
    a_high, a_low = veltkamp_split(a)
    b_high, b_low = veltkamp_split(b)
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def add_limb(high: Real, low: Real, limb: Real) -> tuple[Real, Real]:
    """Add the next lower limb to the double-length number high + low."""
    high, error = two_sum(high, limb)
    return two_sum(high, low + error)


def divide(high: Real, low: Real, mass_high: Real, mass_low: Real) -> Real:
    """A double-length sum over a double-length mass. The mean of equal rows is that row."""
    quotient = high / mass_high
    product, error = two_product(quotient, mass_high)
    return quotient + (((high - product) - error) + (low - quotient * mass_low)) / mass_high


def double_length(limbs: Any) -> tuple[Any, Any]:
    """The sum over the last axis of an array of limbs, as high + low."""
    high, low = limbs[..., 0], 0.0
    for index in range(1, limbs.shape[-1]):
        high, low = add_limb(high, low, limbs[..., index])
    return high, low


def limb_total(limbs: Any) -> Any:
    """The sum over the last axis of an array of limbs, rounded to float64."""
    count = limbs.shape[-1]
    if count <= 2:
        return limbs[..., 0] if count == 1 else limbs[..., 0] + limbs[..., 1]
    return double_length(limbs)[0]


def rough_limb_total(limbs: Any) -> Any:
    """`limb_total` to within a few roundoffs, for sums of terms that have one sign."""
    return sum((limbs[..., index] for index in range(1, limbs.shape[-1])), limbs[..., 0])


def round_centers(xp: Any, centers: Any, float32_centers: bool) -> Any:
    """Round float64 centres to float32 values if asked. The array stays float64."""
    return xp.astype(xp.astype(centers, xp.float32), xp.float64) if float32_centers else centers


SCALAR_RULES = split, two_sum, veltkamp_split, two_product, add_limb, divide  # what kernels compile
