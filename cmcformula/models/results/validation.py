"""The optimism-corrected scores of a selected model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from cmcformula.arguments import validate_integer
from cmcformula.criteria import Criterion
from cmcformula.errors import CmcError, ResamplingWarning, emit_warning
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.fitting import build_selection_loss
from cmcformula.likelihoods.scoring.factory import make_scorer
from cmcformula.models.results.refits import Refits
from cmcformula.models.results.shrunken_model import ShrunkenModel
from cmcformula.models.results.snapshot import SelectionSnapshot
from cmcformula.report.document import Summary, SummaryMixin
from cmcformula.report.plots.resampling import plot_calibration
from cmcformula.report.summaries import validation_summary as layout
from cmcformula.resampling.optimism import estimate_optimism
from cmcformula.resampling.runs import get_units
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions
from cmcformula.space import Constraints, build_space
lazy from cmcformula.report.plots.canvas import Canvas


@dataclass(frozen=True, repr=False, eq=False)
class Validation(SummaryMixin):
    """Optimism-corrected scores, returned by `Selection.validate`.

    Attributes
    ----------
    scores : DataFrame
        The rows are `c_index`, the calibration `slope`, and `brier` or `r_squared`; with several
        `times`, ``brier_365`` and so on. The columns are `apparent`, the score on the fitted rows;
        `optimism`, the mean of `resamples`; and `corrected`, their difference.
    resamples : DataFrame
        One row per resample: its model's scores on the resample minus those on the original rows.
        A score is NaN where it is undefined, as is the slope of a model with no terms.
    trouble : DataFrame
        One row per resample: the flags of `Bootstrap`; `no_model`, if nothing was scored;
        `no_terms`; and `unscored`, the number of original cases that its model cannot predict.
    criterion : str
        The label of the criterion.
    times : tuple of float
        The times of a Cox model's absolute risks.
    drawn : str
        The resampling unit, as in `Bootstrap`.
    """

    scores: pd.DataFrame
    resamples: pd.DataFrame
    trouble: pd.DataFrame
    criterion: str
    times: tuple[float, ...]
    drawn: str
    _model: Fitted
    _is_held_out: bool

    @property
    def shrinkage(self) -> float:
        """The corrected slope divided by the apparent one, within [0, 1]; 1 without terms."""
        if not self._model.statistics.size:
            return 1.0
        apparent, _, corrected = self.scores.loc["slope"]
        return float(np.clip(corrected / apparent, 0, 1))

    @cached_property
    def shrunken_model(self) -> ShrunkenModel:
        """The selected model with its slopes multiplied by `shrinkage`, and its intercept,
        thresholds or baseline hazard estimated again."""
        if np.isnan(self.shrinkage):
            raise CmcError(
                "there is no shrunken model, because the calibration slope is undefined: the "
                "selected model separates the data, or no resample selected a term. Use more "
                "resamples, or fewer candidate terms"
            )
        note = f"This model was selected by {self.criterion}."
        return ShrunkenModel(self._model, self.shrinkage, note)

    @property
    def has_calibration(self) -> bool:
        """Whether `calibration` is defined for this class of model."""
        return bool(make_scorer(self._model.likelihood, None).quantity)

    def calibration(self, *, bins: int = 10) -> pd.DataFrame:
        """Compare observed with predicted means on the fitted rows; see `DataScores.calibration`.

        `observed` is apparent, and so is optimistic. The added column `shrunken`, the mean
        prediction of `shrunken_model` in each bin, estimates what new data would show.
        """
        bins, model = validate_integer("bins", bins, minimum=1), self._model
        rows, tables = model.obs.weights > 0, []
        for frame in model.imputations or (model,):
            scorer = make_scorer(frame.likelihood, self.times or None).take_rows(rows)
            if frame.obs.robust and frame.obs.robust.is_survey:
                scorer = scorer.rescale_survey_weights()
            x, shrunken = frame.matrix.values[rows], None
            if not np.isnan(self.shrinkage):
                shrunken = scorer.predict(self.shrunken_model._parameters, x).values
            values, cases = scorer.predict(model.parameters, x).values, Cases(scorer.likelihood)
            tables.append(scorer.build_calibration_table(values, cases.counts, bins, shrunken))
        return tables[0] if len(tables) == 1 else _average_tables(tables)

    def plot(self, *, bins: int = 10, ax: Canvas = None) -> Axes:
        """Draw the `calibration` with matplotlib, on `ax` if given, and return the Axes."""
        scorer, scores = make_scorer(self._model.likelihood, None), self.scores["corrected"]
        title = f"Calibration of {self.criterion}\nCorrected: {layout.format_scores(scores)}"
        table = self.calibration(bins=bins)
        return plot_calibration(table, title, scorer.quantity, scorer.is_ratio, ax)

    def summary(self) -> Summary:
        """Return the table of scores and any warnings."""
        return layout.summarize_validation(self._build_overview())

    def methods(self) -> str:
        """Return the sentences that describe this validation, for the methods of a paper."""
        return layout.format_validation_methods(self._build_overview())

    def _build_overview(self) -> layout.ValidationOverview:
        return layout.ValidationOverview(
            self.scores, self.resamples, self.trouble, self.criterion, self.times, self.drawn,
            self._is_held_out, self._model.statistics.size > 0, self.shrinkage,
            int(Cases(self._model.likelihood).counts.sum()),
        )  # fmt: skip


def check_validation(validation: Any, snapshot: SelectionSnapshot) -> None:
    """Raise CmcError unless `validation` is None, or is of the model that `snapshot` reports."""
    if validation is None:
        return
    if not isinstance(validation, Validation):
        raise CmcError("validation must be the result of validate, as in sel.validate(200, seed=1)")
    choice, validated = snapshot.overview.primary, validation._model
    if validation.criterion != choice.label:
        raise CmcError(
            f"validation is for another criterion, {validation.criterion}, than the reported "
            f"{choice.label}; pass the same criterion= to both calls"
        )
    model = None if choice.size is None else snapshot.refits.get_model(choice.size)
    if not (
        model
        and model.design.formula == validated.design.formula
        and np.allclose(model.estimate.coef, validated.estimate.coef, 1e-6, 0, equal_nan=True)
    ):
        raise CmcError("validation is for another model or other rows; call validate again")


def _average_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Average the imputations' calibration tables, matching the bins of each level or time."""
    stacked = pd.concat(dict(enumerate(tables)), names=["imputation"]).reset_index(0)
    keys = [name for name in ("level", "time") if name in stacked]
    stacked["bin"] = stacked.groupby(["imputation", *keys]).cumcount().to_numpy()
    means = stacked.groupby([*keys, "bin"], sort=False, as_index=False).mean()
    return means.assign(n=means["n"].round().astype(int))[tables[0].columns]


def validate_selection(
    refits: Refits, criterion: Criterion, n: int, seed: Any, times: Any, options: SearchOptions
) -> Validation:
    """Implement `Selection.validate`. `criterion` must select a model."""
    selector, size = refits.selector, refits.selector.choose_model(criterion).size
    assert size is not None
    model, units = refits.get_model(size), get_units(selector, size) or ()
    label, is_held_out = selector.format_label(criterion), refits.holdout is not None
    if is_held_out:
        selector = _build_refit_problem(refits, model)
        units = tuple(range(len(selector.space.names)))
    result = estimate_optimism(
        selector, None if is_held_out else criterion, units, n,
        seed=seed, times=times, options=options,
    )  # fmt: skip
    optimism = result.resamples.mean()
    if not size and "c_index" in optimism:
        optimism["c_index"] = 0.0  # no estimate affects the order of the predictions
    scores = pd.DataFrame({"apparent": result.apparent, "optimism": optimism})
    scores = scores.assign(corrected=result.apparent - optimism).rename_axis("score")
    validation = Validation(
        scores,
        result.resamples,
        result.flags,
        label,
        result.times,
        result.drawn,
        model,
        is_held_out,
    )
    for message in layout.list_bias_warnings(validation._build_overview()):
        emit_warning(message, ResamplingWarning)
    return validation


def _build_refit_problem(refits: Refits, model: Fitted) -> Selector:
    """Build the problem whose full model is `model`, on the rows that were held out."""
    design = model.design
    likelihood = bind_design(refits.selector.likelihood, design)
    loss = build_selection_loss(likelihood, design, refits.kept_terms)
    blocks = loss.solver.build_blocks(design)
    return Selector(blocks.values, loss, build_space(design, blocks, Constraints()))
