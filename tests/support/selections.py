"""Data and selections for the tests of rankings, averages and holdouts."""

import numpy as np
import pandas as pd
from oracle.constrained import draw_case, draw_limited_case

from cmcformula import cmc


def select_constrained_case(seed):
    """Return a random constrained case, its admissible models by brute force, and its selection."""
    case = (draw_case if seed % 2 else draw_limited_case)(seed)
    if not (models := case.fit_admissible()):
        del case.options["keep"]
        models = case.fit_admissible()
    return case, models, cmc(case.formula, case.data, **case.arguments)


def compute_akaike_weights(values):
    weights = np.exp((np.min(values) - np.array(values)) / 2)
    return weights / weights.sum()


def build_regression_data():
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(rng.normal(size=(80, 4)), columns=list("abcd"))
    return frame.assign(g=list("pqrs") * 20, y=frame.a + 0.3 * frame.b + rng.normal(size=80))
