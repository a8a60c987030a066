"""Fox and Monette's (1992) generalised variance inflation factors."""

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError, emit_warning
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.numerics.linalg import (
    Floats,
    compute_r_factor,
    find_independent_columns,
    solve_upper,
)


def compute_vif(model: Fitted) -> pd.DataFrame:
    """Compute each term's GVIF: the determinant of its block of the coefficients' correlation
    matrix, times that of its block of the inverse. Intercepts and thresholds are excluded."""
    layout = model.layout
    if not model.is_estimable.all():
        aliased = layout.format_columns(~model.is_estimable)
        raise CmcError(
            f"the model has aliased columns ({aliased}), whose variance inflation is "
            "infinite; drop their terms or merge empty cells first"
        )
    if layout.is_term_coefficient.all() and layout.term_labels and not model.design.intercept:
        emit_warning(
            "The model has no intercept, so the VIFs are uncentered and depend on the column means."
        )
    root = model.parameters.root
    assert root is not None
    root = root[layout.is_term_coefficient]
    if not (np.isfinite(root).all() and find_independent_columns(root.T).all()):
        raise CmcError(
            "the coefficients' covariance is singular or undefined, so the VIFs are undefined; "
            "use fewer terms, or more observations or clusters"
        )
    factor = compute_r_factor([root.T / np.linalg.norm(root, axis=1)])
    inverse = solve_upper(factor, np.eye(len(root))).T
    terms = layout.term_indices[layout.is_term_coefficient]
    blocks = [terms == term for term in range(len(layout.term_labels))]
    logs = np.array([sum(_compute_log_volume(m[:, b]) for m in (factor, inverse)) for b in blocks])
    df = np.array([block.sum() for block in blocks], dtype=int)
    with np.errstate(over="ignore"):
        table = {"gvif": np.exp(2 * logs), "df": df, "adjusted": np.exp(logs / df)}
    return pd.DataFrame(table, pd.Index(layout.term_labels, name="term"))


def _compute_log_volume(columns: Floats) -> float:
    return float(np.log(np.abs(compute_r_factor([columns]).diagonal())).sum())
