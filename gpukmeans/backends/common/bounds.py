"""The error bounds of the screens, and the rules that keep bounds true as the centres drift.

A *screen* estimates distances cheaply in a `Frame`, where points are centred, scaled and rounded to
float32. From an estimate it derives an upper and a lower bound on the true, unsquared distance in
that frame. A centre whose lower bound is above another's upper bound cannot be the nearest. Bounds
outlive an iteration by the triangle inequality (Hamerly 2010; Ding et al. 2015).

All bounds are rounded outward by `UP` and `DOWN`. Their margin of 2⁻²¹ covers a few float32
operations, and the float64 distance's own rounding, d · 2⁻⁵³ for d up to 2²⁰.

The functions on `Float32` use operators only, so both Numba targets compile them, for numbers and
for SIMD vectors. Every test is false for NaN, and a false test only means more work.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukmeans.backends.common.integers import ceil_div

Float32 = Any  # a float32, or a SIMD vector of them

ROUNDOFF = 2.0**-24
UP = np.float32(1 + 2.0**-21)
DOWN = np.float32(1 - 2.0**-21)

# Coordinates are clamped to ±CLAMP, so no float32 sum of squares overflows. Clamping moves points
# closer, so lower bounds hold. A row within REACH of the origin is not clamped, and is more than
# REACH from any centre that is; so an upper bound holds if it and the row's length are below REACH.
CLAMP = 2.0**40
REACH = np.float32(2.0**38)
FAR = np.float32(4 * CLAMP)  # a lower bound is never larger, so it stays finite as drift lowers it

_UNDERFLOW = 2.0**-50  # above the root of all that d float32 squares can lose to underflow

# The next four affect only how often a screen is undecided. They are estimates, not tuned.
_MEDIAN_ROWS = 11  # a rough median is enough to tell the outliers
_MEAN_WITHIN = 4  # median distances: rows beyond are left out of the origin
_RADIUS_WITHIN = 16  # median distances: rows beyond are left out of the radius
_RADIUS_MARGIN = 1.6  # for rows that are longer than any in the sample

_LARGEST_SCALE_EXPONENT = 450  # keeps the float64 distance's underflow below `_UNDERFLOW` too


class Frame(NamedTuple):
    """A point p has the coordinates (p − origin) × scale, clamped and rounded to float32."""

    origin: Any  # (d,) float64
    scale: float  # a power of two
    floor: float  # an error that every distance in the frame may have, however short
    radius: float  # a length, in the frame, that few points exceed


def frame_of(sample: np.ndarray, cosine: bool) -> Frame:
    """A frame that suits most of an (m, d) sample of points. Any frame gives the same labels."""
    middle, few = len(sample) // 2, sample[:: ceil_div(len(sample), _MEDIAN_ROWS)]
    median = np.sort(few, axis=0)[len(few) // 2]
    offsets = sample - median
    squares = np.einsum("ij,ij->i", offsets, offsets)
    typical = float(np.sort(squares)[middle] or squares.max() or 1.0)
    # The mean makes rows shortest, which tightens every error bound; far rows must not drag it.
    is_near = squares <= _MEAN_WITHIN**2 * typical
    shift = np.einsum("ij,i->j", offsets, is_near / np.count_nonzero(is_near))
    about_mean = squares + np.einsum("ij,j->i", offsets, -2 * shift)
    longest = about_mean.max(where=squares <= _RADIUS_WITHIN**2 * typical, initial=-np.inf)
    longest = math.sqrt(max(longest + np.einsum("j,j", shift, shift), 0))
    scale = math.ldexp(1.0, min(-math.frexp(math.sqrt(typical))[1], _LARGEST_SCALE_EXPONENT))
    # Kernels may multiply by 1 / length where the definition divides.
    floor = _UNDERFLOW + (scale * 2.0**-50 if cosine else 0.0)
    return Frame(median + shift, scale, floor, max(_RADIUS_MARGIN * longest * scale, 2.0**-10))


def difference_error(width: int) -> float:
    """The relative error of an unsquared distance that is summed from float32 differences.

    Each difference, square and addition rounds once: (d + 3) roundoffs on the square, half that on
    its root. The rounding of the coordinates adds a roundoff of ‖x‖ + ‖c‖ ≤ 2‖x‖ + ‖x − c‖, whose
    first term `LENGTH_ERROR` covers.
    """
    return (0.6 * width + 6) * ROUNDOFF


LENGTH_ERROR = np.float32(3 * ROUNDOFF)


def product_error(terms: int) -> float:
    """γ, such that ‖x‖² + ‖c‖² − 2 x·c in float32 is within γ(‖x‖² + ‖c‖²) of the true square.

    A sum of t rounded terms errs by at most 1.1 t roundoffs of Σ|xᵢcᵢ| ≤ (‖x‖² + ‖c‖²) / 2, for t
    up to 2²⁰, and it counts twice. Rounding the coordinates, the two squared lengths and the last
    few operations adds under 16 roundoffs.
    """
    return (1.1 * terms + 16) * ROUNDOFF


def loosen_upper(bound: Float32, by: Float32) -> Float32:
    """Raise an upper bound so that it holds after an error, or a centre's drift, of `by`."""
    return (bound + by) * UP


def loosen_lower(bound: Float32, by: Float32) -> Float32:
    """Lower a lower bound so that it holds after an error, or a centre's drift, of `by`."""
    return (bound * DOWN - by) * DOWN


def is_pruned(lower: Float32, upper: Float32) -> Any:
    """Whether centres at `lower` or beyond are surely farther than one within `upper`."""
    return (lower > upper) & (upper < REACH)


SCALAR_RULES = loosen_upper, loosen_lower, is_pruned  # what kernels compile
