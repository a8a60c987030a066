"""The cases, events and exposure of each row of a table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cmcformula.formula import Design
from cmcformula.likelihoods.disclosure import count_cases
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.rows import is_whole
from cmcformula.models.tables.blocks import TableRow, find_indicators
from cmcformula.numerics.linalg import Floats


def count_by_row(model: Fitted, rows: Sequence[TableRow], y_level: str | None) -> pd.DataFrame:
    """Sum the amounts over the levels of each of `rows`, averaged over any imputations.

    A row without levels has the totals. A 0/1 variable counts as its level 1.
    """
    models, indicators = model.imputations or (model,), find_indicators(model.design)
    return sum(_count_one_model(each, rows, y_level, indicators) for each in models) / len(models)


def _count_one_model(
    model: Fitted, rows: Sequence[TableRow], y_level: str | None, indicators: set[str]
) -> pd.DataFrame:
    design, amounts = model.design, _collect_amounts(model, y_level)
    variables, positions = design.spec.fixed.variables, design.positions
    values, sums, by_cell = np.array([*amounts.values()]), [], {}
    for row in rows:
        cell = {
            part.variable: levels.index(part.level)
            for part in row.parts
            if (levels := variables[part.variable].vector.levels)
        }
        cell |= {part.variable: 1 for part in row.parts if part.variable in indicators}
        shape = [len(variables[name].vector.levels) or 2 for name in cell]
        if (names := tuple(cell)) not in by_cell:
            codes = [variables[name].vector.values[positions].astype(np.intp) for name in names]
            flat = np.ravel_multi_index(codes, shape) if names else np.zeros_like(positions)
            table = [np.bincount(flat, amount, int(np.prod(shape))) for amount in values]
            by_cell[names] = np.transpose(table).reshape(*shape, -1)
        sums.append(by_cell[names][tuple(cell.values())])
    return pd.DataFrame(np.reshape(sums, (len(rows), len(amounts))), columns=list(amounts))


def _collect_amounts(model: Fitted, y_level: str | None) -> dict[str, Floats]:
    """Return each data row's "n" and whichever of "events", "exposure" and "weight" apply.

    Frequency weights and trials count cases. Survey weights do not change any amount.
    """
    design, obs, likelihood, cases = model.design, model.obs, model.likelihood, count_cases(model)
    is_binomial = likelihood.make_prediction_model().has_trial_weights
    is_rate = likelihood.wording.ratio == "Rate ratio"
    # Weights that do not count cases: precisions, or the exposures of a rate.
    has_weights = "weights" in design.arguments and not np.array_equal(cases, obs.weights)
    if is_binomial and not np.allclose(cases, obs.weights):
        cases = cases * obs.trials
    amounts, multiplier = {"n": cases}, design.weights if has_weights and is_rate else cases
    is_weighted_rate = has_weights and is_rate and not is_whole(obs.y)
    if y_level is not None and (levels := likelihood.make_fold_scorer().outcome.levels):
        amounts["events"] = cases * (obs.y == levels.index(y_level))
    elif likelihood.wording.unit != "observation" and obs.y.ndim == 2:
        amounts["events"] = cases * obs.y[:, -1]
    elif is_rate or (is_binomial and is_whole(cases * obs.y)):
        amounts["events"] = multiplier * obs.y
    is_log_linear = is_rate or likelihood.wording.ratio == "Ratio of means"
    if "exposure" in design.arguments or (is_log_linear and design.offset_labels):
        amounts["exposure"] = multiplier * np.exp(_compute_log_exposure(design))
    elif is_weighted_rate:
        amounts["exposure"] = multiplier
    if has_weights and not (is_binomial or "exposure" in amounts):
        amounts["weight"] = design.weights
    return amounts


def _compute_log_exposure(design: Design) -> Floats:
    """Sum the offsets that are exposure=, or else those that are logarithms, or else all."""
    spec = design.spec
    pairs = zip(spec.offsets, design.offset_labels, strict=True)
    offsets = [offset for offset in spec.offsets if offset.is_log_exposure]
    offsets = offsets or [offset for offset, label in pairs if label.startswith("log(")]
    if len(offsets) in (0, len(spec.offsets)):
        return design.offset
    return np.sum([offset.to_numeric(spec.frame)[design.positions] for offset in offsets], axis=0)
