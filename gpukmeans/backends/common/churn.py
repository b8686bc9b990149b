"""Lloyd's stop test, `Rows.churn`, in the array API. Both devices compile `cluster_churn`."""

from typing import Any

from gpukmeans.backends.common.exact import TINIEST, Real, limb_total
from gpukmeans.backends.datatypes import EMPTIED, GAINED, LOST, MASS, Churn, Totals


def cluster_churn(exchanged: Real, mass: Real) -> Real:
    """What a cluster gained or lost, over what it holds: `EMPTIED` if it has lost everything."""
    return exchanged / (mass + (exchanged / EMPTIED + TINIEST))


def churn(xp: Any, totals: Totals, tol: float) -> Churn:
    flow = limb_total(totals.flow)
    exchanged = xp.maximum(flow[..., GAINED], flow[..., LOST])
    largest = xp.max(cluster_churn(exchanged, flow[..., MASS]), axis=1)
    active = largest > tol
    moved = limb_total(xp.sum(totals.flow[:, :, GAINED, :], axis=1))  # limbs add exactly
    report = xp.stack([largest, moved], axis=1)
    return Churn((exchanged > 0) & active[:, None], active, report)
