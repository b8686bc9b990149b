"""The assignment under size limits, as a linear program for SciPy. It uses none of the library."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog


def assert_cheapest(costs, labels, min_size, max_size):
    """The labels keep the limits, and cost no more than the optimum for these (n, k) costs."""
    count, k = costs.shape
    sizes = np.bincount(labels, minlength=k)
    assert np.all((min_size <= sizes) & (sizes <= max_size)), "the sizes break the limits"
    found = costs[range(count), labels].sum()
    if found == 0:
        return
    # Clipped and scaled, since the solver's tolerances are absolute.
    scaled = np.minimum(costs, 2 * found) / found * 1e6
    sizes_of = sparse.kron(np.ones((1, count)), sparse.eye(k))
    bounds = np.concatenate([np.broadcast_to(max_size, k), -np.broadcast_to(min_size, k)])
    one_each = sparse.kron(sparse.eye(count), np.ones((1, k))), np.ones(count)
    best = linprog(scaled.ravel(), sparse.vstack([sizes_of, -sizes_of]), bounds, *one_each).x
    assert found <= costs.ravel() @ best.round() * (1 + 1e-9), "other labels are cheaper"
