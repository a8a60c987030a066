"""Enumerators that fit each subset with a single-model fitter.

`refit_subsets` is given the package's own fitter (`glm`, `lm`, `lmer` or `glmer`), so it checks
the search and not the fitter; the comparisons with R check that. `select_with_statsmodels` runs no
package code.
"""

import numpy as np
import statsmodels.api as sm
from scipy import stats

from oracle.enumeration import list_subsets

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}


def refit_subsets(fitter, base_formula, terms, data, sizes=None, **options):
    """Map each subset of `terms`, with a length in `sizes`, to its fit added to `base_formula`."""
    return {
        subset: fitter(" + ".join([base_formula, *subset]), data, **options)
        for subset in list_subsets(terms)
        if sizes is None or len(subset) in sizes
    }


def build_matrix(data, terms):
    return np.c_[np.ones(len(data)), data[list(terms)]]


def select_with_statsmodels(data, family):
    """Return the terms and the fit that CMC, AIC and BIC select among the columns other than y."""
    names = list(data.columns.drop("y"))
    fits = [
        (terms, sm.GLM(data.y.to_numpy(), build_matrix(data, terms), FAMILIES[family]).fit())
        for terms in list_subsets(names)
    ]
    cutoff = stats.chi2.median(len(names) + 1)
    accepted = [m for m in fits if 2 * (fits[-1][1].llf - m[1].llf) <= cutoff]
    return [
        min(accepted, key=lambda m: (len(m[0]), -m[1].llf)),
        *(min(fits, key=lambda m: k * len(m[0]) - 2 * m[1].llf) for k in (2, np.log(len(data)))),
    ]
