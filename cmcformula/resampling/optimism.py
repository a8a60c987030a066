"""The bootstrap estimate of the optimism of a selected model's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cmcformula.arguments import MAX_COUNT, validate_integer
from cmcformula.criteria import Criterion
from cmcformula.errors import CmcError
from cmcformula.likelihoods.cases import Cases
from cmcformula.likelihoods.estimate import Coefficient, Estimate, Parameters
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.scoring.factory import make_scorer
from cmcformula.likelihoods.scoring.scorer import Scorer, Scores
from cmcformula.numerics.linalg import Floats
from cmcformula.resampling.resample import Resample, describe_drawn_unit
from cmcformula.resampling.runs import (
    RunResult,
    build_warning_table,
    make_random_generator,
    run_tasks,
)
from cmcformula.selection import Selector
from cmcformula.selection.options import SearchOptions


class Optimism(NamedTuple):
    """The scores on the original rows, each resample's optimism and flags, and the unit drawn."""

    apparent: pd.Series
    resamples: pd.DataFrame
    flags: pd.DataFrame
    drawn: str
    times: tuple[float, ...]


class _ResampleResult(NamedTuple):
    """`optimism` is empty if there is no model. `unscored` counts the unpredictable cases, and
    `undrawn` those of the rows that were not drawn."""

    run: RunResult
    optimism: Scores
    saturated: bool = False
    unscored: int = 0
    undrawn: int = 0


def estimate_optimism(
    selector: Selector,
    criterion: Criterion | None,
    units: Sequence[int],
    n: int,
    *,
    seed: Any,
    times: Any,
    options: SearchOptions,
) -> Optimism:
    """Score the model `units`, and repeat its selection by `criterion` on `n` resamples.

    If `criterion` is None, the terms were selected on other rows, and each resample refits them.
    """
    rng = make_random_generator(seed)
    generators = rng.spawn(validate_integer("n", n, minimum=1, maximum=MAX_COUNT))
    problem = selector.take_rows(
        selector.obs.weights > 0, criteria=[criterion] if criterion else ()
    )
    cases, scorer = Cases(problem.likelihood), make_scorer(problem.likelihood, times)
    # Predictors that were imputed from a row's response would leak it into that row's score.
    fitters = problem.submodel_fitter.list_imputations(np.ones(len(problem.x), dtype=bool))
    scorers = [scorer.bind_likelihood(fitter.likelihood) for fitter in fitters]
    evaluator = _Evaluator(problem, cases, fitters, scorers)
    estimate = problem.fit_units(units)
    apparent = evaluator.score_training_rows(problem, units, estimate, fits_slope=True)[0]
    fixed_units = None if criterion else tuple(units)
    task = partial(_score_resample, evaluator, fixed_units, options.time_limit)
    results = run_tasks(task, generators, "Validation", options)
    flags = build_warning_table([result.run for result in results], "resample").assign(
        saturated=[result.saturated for result in results],
        no_model=[not result.optimism for result in results],
        no_terms=[result.run.sizes[0] == 0 for result in results],
        unscored=[result.unscored for result in results],
    )
    if flags["no_model"].all():
        raise CmcError(
            "no resample gave a model that could be scored, as when the columns are too many for "
            "the distinct rows; use cross_validate, or pass criterion='ebic'"
        )
    if problem.obs.groups is not None:
        _validate_new_groups(results)
    table = pd.DataFrame([result.optimism for result in results], flags.index, list(apparent))
    drawn = describe_drawn_unit(problem, cases)
    return Optimism(pd.Series(apparent), table, flags, drawn, scorer.times)


def _validate_new_groups(results: Sequence[_ResampleResult]) -> None:
    """Raise if most models were scored only on their own groups, which shows no optimism."""
    is_in_sample = [result.unscored >= result.undrawn for result in results if result.undrawn]
    if 2 * sum(is_in_sample) > len(is_in_sample):
        raise CmcError(
            "validate resamples whole groups, but the model cannot predict a group that was not "
            "drawn, because each has its own level of a factor or its own stratum. To validate for "
            "new rows of the same groups, omit cluster=; for new groups, remove that term"
        )


@dataclass(frozen=True)
class _Evaluator:
    """Scores a model on its training rows and on the original `problem`.

    `fitters` and `scorers` have an item for each imputation of `problem`; scores are averaged.
    """

    problem: Selector
    cases: Cases
    fitters: Sequence[SubmodelFitter]
    scorers: Sequence[Scorer]

    def score_training_rows(
        self, selector: Selector, units: Sequence[int], estimate: Estimate, fits_slope: bool
    ) -> tuple[Scores, list[Parameters]]:
        """Also return each imputation's parameters. A maximum likelihood fit has a slope of 1."""
        columns, scores, parameters = selector.space.get_columns(units), [], []
        for fitter in (fitters := selector.submodel_fitter.list_imputations()):
            scorer, x = (
                self.scorers[0].bind_likelihood(fitter.likelihood),
                fitter.build_matrix(columns),
            )
            parameters.append(scorer.build_parameters(x, fitter.intercept, estimate))
            slope = None if fits_slope or len(fitters) > 1 else 1.0
            scores.append(_compute_scores(scorer, parameters[-1], x, estimate, slope))
        return _average_scores(scores), parameters

    def compute_optimism(
        self, resample: Resample, units: Sequence[int], estimate: Estimate
    ) -> tuple[Scores, int]:
        """Return the training scores minus the original rows' scores, and the unscored cases."""
        training, parameters = self.score_training_rows(resample.selector, units, estimate, False)
        columns, scores, unscored = self.problem.space.get_columns(units), [], 0
        for fitter, scorer, fitted in zip(self.fitters, self.scorers, parameters, strict=True):
            x = fitter.build_matrix(columns)
            rows = scorer.find_predictable_rows(x, estimate, resample.counts > 0)
            unscored = max(unscored, int(self.cases.counts[~rows].sum()))
            scores.append(_compute_scores(scorer.take_rows(rows), fitted, x[rows], estimate, None))
        original = _average_scores(scores)
        return {name: value - original[name] for name, value in training.items()}, unscored


def _compute_scores(
    scorer: Scorer, parameters: Parameters, x: Floats, estimate: Estimate, slope: float | None
) -> Scores:
    """Score the rows of `scorer`. Absorbed level effects become one more column of `x`."""
    likelihood = scorer.likelihood
    if (fixed := likelihood.make_fold_scorer().fix_level_effects(estimate)) is not likelihood:
        effects = fixed.obs.offset - likelihood.obs.offset
        eta = parameters.compute_linear_predictor(x) + effects
        x = np.column_stack([np.ones(len(eta)), eta])
        parameters = Parameters([Coefficient("", 1)], np.ones(1))
    return scorer.compute_scores(scorer.predict(parameters, x), slope)


def _average_scores(scores: Sequence[Scores]) -> Scores:
    return {name: sum(each[name] for each in scores) / len(scores) for name in scores[0]}


def _score_resample(
    evaluator: _Evaluator,
    fixed_units: tuple[int, ...] | None,
    time_limit: float | None,
    rng: np.random.Generator,
) -> _ResampleResult:
    resample = Resample(evaluator.problem, evaluator.cases, None, rng)
    try:
        if fixed_units is None:
            run, saturated = resample.select_models(time_limit, checks_separation=False)
        else:
            lost_level = resample.selector.sizes.rank < evaluator.problem.sizes.rank
            run, saturated = RunResult((len(fixed_units),), (fixed_units,), lost_level), False
        if (units := run.units[0]) is None:
            return _ResampleResult(run, {}, saturated)
        estimate = resample.selector.fit_units(units)
        optimism, unscored = evaluator.compute_optimism(resample, units, estimate)
    except CmcError as error:
        return _ResampleResult(RunResult((None,), (None,), failure=str(error)), {})
    run, undrawn = run._replace(separated=estimate.unbounded), resample.counts == 0
    return _ResampleResult(run, optimism, False, unscored, evaluator.cases.counts[undrawn].sum())
