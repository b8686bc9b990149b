"""`Rows.churn` in the array API, and the rule that the kernels for it share."""

from typing import Any

from gpukmeans.backends.exact import TINIEST, Real, collapse
from gpukmeans.backends.protocol import EMPTIED, GAINED, LOST, MASS, Churn, Totals


def share_of(exchanged: Real, mass: Real) -> Real:
    """What a cluster gained or lost, over what it holds: `EMPTIED` if it has lost everything."""
    return exchanged / (mass + (exchanged / EMPTIED + TINIEST))


def churn(xp: Any, totals: Totals, tol: float) -> Churn:
    flow = collapse(totals.flow)
    exchanged = xp.maximum(flow[..., GAINED], flow[..., LOST])
    largest = xp.max(share_of(exchanged, flow[..., MASS]), axis=1)
    active = largest > tol
    moved = collapse(xp.sum(totals.flow[:, :, GAINED, :], axis=1))  # limbs add exactly
    report = xp.stack([largest, moved], axis=1)
    return Churn((exchanged > 0) & active[:, None], active, report)
