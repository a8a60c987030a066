"""Enumerators of subsets, and fits of every subset of a matrix's columns. No package code runs."""

from collections import Counter
from itertools import combinations

import numpy as np
from scipy import special


def list_subsets(items, max_size=None):
    """Return every subset with at most `max_size` items as a tuple, the smallest first."""
    sizes = range(1 + (len(items) if max_size is None else max_size))
    return [subset for size in sizes for subset in combinations(items, size)]


def list_hierarchical_subsets(terms):
    """Return the subsets that contain the main effects of each of their interactions."""
    return [
        subset
        for subset in list_subsets(terms)
        if all(variable in subset for term in subset for variable in term.split(":"))
    ]


def count_subsets_by_rank(x, max_size=None):
    """Count the subsets of the columns of `x` by their rank after centring."""
    centred = x - x.mean(axis=0)
    return Counter(
        np.linalg.matrix_rank(centred[:, subset], 1e-9) if subset else 0
        for subset in list_subsets(range(x.shape[1]), max_size)
    )


def fit_least_squares_subsets(x, y, max_size=None):
    """Return the inclusion mask and the residuals of each subset, fitted with an intercept."""
    x, y, column_count = (x - x.mean(axis=0)) / x.std(axis=0), y - y.mean(), x.shape[1]
    subsets = list_subsets(range(column_count), max_size)
    masks = np.array([[j in subset for j in range(column_count)] for subset in subsets])
    gram = np.where(masks[:, :, None] & masks[:, None], x.T @ x, np.eye(column_count))
    coef = np.linalg.solve(gram, (masks * (y @ x))[..., None])[..., 0]
    return masks, y - coef @ x.T


def compute_least_squares_weights(x, y, penalty):
    """Return the inclusion mask and the Akaike weight of each subset, at `penalty` per column."""
    masks, residuals = fit_least_squares_subsets(x, y)
    values = len(y) * np.log(np.vecdot(residuals, residuals)) + penalty * masks.sum(axis=1)
    return masks, special.softmax(-values / 2)
