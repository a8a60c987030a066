"""The results of a Cox fit: its residuals, survival curves and test of proportional hazards."""

from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.arguments import validate_flag, validate_fraction, validate_option
from cmcformula.errors import CmcError
from cmcformula.inference.assumptions import AssumptionTest
from cmcformula.likelihoods.fitted import Components
from cmcformula.likelihoods.interfaces.inference import compute_critical_value
from cmcformula.likelihoods.rows import Codes
from cmcformula.likelihoods.survival.cox import curves
from cmcformula.likelihoods.survival.cox.proportionality import (
    TRANSFORMS,
    ProportionalityTable,
    compute_zph_table,
    run_proportional_hazards_test,
    transform_times,
)
from cmcformula.likelihoods.survival.cox.time_ties import snap_to_events
from cmcformula.likelihoods.survival.kernel.graph import index_within_runs, is_same_as_previous
from cmcformula.likelihoods.survival.kernel.scans import solve_recurrence
from cmcformula.likelihoods.survival.objective_function import CoxObjectiveFunction
from cmcformula.likelihoods.survival.results import (
    ConditionalDiagnostics,
    ConditionalFitted,
    ConditionalFormatter,
    ConditionalInference,
    compute_chi_squared,
)
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.numbers import format_number, format_p_values
from cmcformula.report.plots import survival

if TYPE_CHECKING:
    from cmcformula.likelihoods.survival.cox.likelihood import Cox  # noqa: F401


class CoxInference(ConditionalInference["CoxFitted"]):
    def _compute_covariance(self) -> Floats:
        cox, estimate = self.model.likelihood, self.model.estimate
        if not cox.uses_sandwich:
            return estimate.cov
        influence = cox.compute_scores(self.model.matrix.values, estimate) @ estimate.cov
        return influence.T @ influence


class CoxDiagnostics(ConditionalDiagnostics["CoxFitted"]):
    residual_types = (
        "martingale", "deviance", "score", "schoenfeld", "scaledsch", "dfbeta", "dfbetas"
    )  # fmt: skip
    caption = (
        "Deviance residuals and survival curves of the chosen model, and how the two coefficients "
        "that are least constant seem to change with time."
    )
    _separation_template = (
        "Monotone likelihood (separation) in {terms}: some rows have a fitted hazard ratio of 0 "
        "against the events in their risk sets, as when a level has no events."
    )

    def compute_residuals(self, kind: str) -> Any:
        if kind in ("martingale", "deviance"):
            return super().compute_residuals(kind)
        model, obs, cov = self.model, self.model.obs, self.model.estimate.cov
        index = model.design.index
        if kind in ("schoenfeld", "scaledsch"):
            (x, coef), sets = model.estimable_part, obs.risk_sets
            objective = model.likelihood.evaluate_objective(x, coef)
            values = model.likelihood.compute_schoenfeld_residuals(x, objective)
            if kind == "scaledsch":
                values = coef + len(values) * values @ cov
            index = pd.Index(sets.time[sets.event_sets], name="time")
        else:
            scores = model.likelihood.compute_scores(model.matrix.values, model.estimate)
            if kind == "score":
                values = scores / np.where(obs.weights > 0, obs.weights, np.nan)[:, None]
            else:
                values = scores @ cov / (np.sqrt(cov.diagonal()) if kind == "dfbetas" else 1)
        return pd.DataFrame(values, index, np.array(model.layout.names, object)[model.is_estimable])

    def run_assumption_tests(self) -> list[AssumptionTest]:
        return [run_proportional_hazards_test(self.model)] if self.model.estimate.rank else []

    def plot_diagnostics(self, axes: Any) -> Any:
        model, sets, schoenfeld = self.model, self.model.obs.risk_sets, pd.DataFrame()
        if model.estimate.rank:
            p = model.cox_zph(terms=False)["p"].iloc[:-1].sort_values(kind="stable").iloc[:2]
            schoenfeld = self.compute_residuals("scaledsch")[p.index]
            schoenfeld.attrs["p"] = p.to_dict()
        times = transform_times(model.obs, "km")[sets.event_sets]
        points = self._build_residual_points()
        return survival.plot_cox(points, model.survfit(), schoenfeld, times, axes)


class CoxFormatter(ConditionalFormatter["CoxFitted"]):
    def get_call_arguments(self) -> dict[str, str]:
        ties = self.model.likelihood.ties
        return {} if ties == "efron" else {"ties": f'"{ties}"'}

    def _get_error_columns(self) -> dict[str, Floats]:
        if not (model := self.model).likelihood.uses_sandwich:
            return super()._get_error_columns()
        naive = np.zeros(len(model.is_estimable))
        naive[model.is_estimable] = np.sqrt(model.estimate.cov.diagonal())
        return {"se(coef)": naive, "robust se": model.inference.std_errors}

    def format_footer(self) -> list[str]:
        lines = super().format_footer()
        if (model := self.model).likelihood.uses_sandwich:
            null = replace(model.estimate, coef=0 * model.estimate.coef)
            scores = model.likelihood.compute_scores(model.matrix.values, null)
            statistic = compute_chi_squared(scores.sum(axis=0), scores.T @ scores)
            p = format_p_values([special.chdtrc(null.rank, statistic)], 1)[0]
            lines[-1] += f",   Robust = {format_number(round(statistic, 2))}  p={p}"
            note = "The weights are not whole: only the Wald and robust tests allow for that."
            lines += ["", note]
        return lines


class CoxFitted(ConditionalFitted["Cox"]):
    components = Components(CoxInference, CoxDiagnostics, CoxFormatter)
    extensions = (*ConditionalFitted.extensions, "cox_zph", "survfit")

    def cox_zph(self, transform: str = "km", terms: bool = True) -> ProportionalityTable:
        """Test proportional hazards, as R's ``cox.zph``: a small p means that an effect changes.

        Parameters
        ----------
        transform : {"km", "rank", "identity", "log"}
            The time scale on which the trend is tested.
        terms : bool
            A row for each term, or else for each coefficient. GLOBAL tests them all.
        """
        transform, layout = validate_option("transform", transform, TRANSFORMS), self.layout
        if not self.estimate.rank:
            raise CmcError("the model has no coefficients to test for proportional hazards")
        indices, labels = layout.term_indices[self.is_estimable], layout.term_labels
        groups = {labels[index]: indices == index for index in np.unique(indices)}
        if not validate_flag("terms", terms):
            names = compress(layout.names, self.is_estimable)
            groups = dict(zip(names, np.eye(len(indices), dtype=bool), strict=True))
        groups["GLOBAL"] = np.ones(len(indices), dtype=bool)
        return compute_zph_table(self.likelihood, *self.estimable_part, groups, transform)

    def survfit(self, newdata: Any = None, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Compute survival curves with limits, as R's ``summary(survfit(fit, newdata))``.

        Parameters
        ----------
        newdata : DataFrame, optional
            A curve for each row, in its own stratum. By default, one for each stratum at the
            means that ``predict(reference="sample")`` uses.
        times : list of float, optional
            By default the stratum's event times.
        level : float
            The confidence level of the pointwise limits, which are symmetric on the log scale.

        Returns
        -------
        DataFrame
            With the columns curve, time, surv, std_error, conf_low, conf_high and cumhaz.
        """
        z = compute_critical_value(validate_fraction("level", level))
        extras = self.parameters.extras
        if newdata is None:
            levels = ("all",) if self.design.strata is None else self.design.strata.levels
            labels, strata = pd.Index(levels), np.arange(len(levels))
            x = np.tile(extras["sample_means"], (len(levels), 1))
            offset = np.full(len(levels), np.average(self.obs.offset, weights=self.obs.weights))
        else:
            rows = self.design.encode_new_data(newdata)
            labels, x, offset = rows.index, rows.values, rows.offset
            strata = np.zeros(len(x), np.intp) if rows.strata is None else rows.strata
        curve, time, sets = self._build_curve_points(strata, times)
        x = x - extras["strata_means"][strata]
        hazard, error = self._compute_hazards(x, offset, curve, sets)
        with np.errstate(over="ignore", invalid="ignore"):
            table = {"curve": labels[curve], "time": time, "surv": np.exp(-hazard)}
            table["std_error"] = table["surv"] * error
            table["conf_low"] = np.exp(-hazard - z * error)
            table["conf_high"] = np.exp(np.minimum(z * error - hazard, 0))
        return pd.DataFrame(table | {"cumhaz": hazard})

    def _build_curve_points(self, strata: Codes, times: Any) -> tuple[Codes, Floats, Codes]:
        """Return each point's curve index, time, and latest risk set (-1 if there is none)."""
        sets = self.obs.risk_sets
        if times is None:
            low, high = (np.searchsorted(sets.stratum, strata, side) for side in ("left", "right"))
            curves.check_size(len(strata), int((high - low).max(initial=0)))
            curve = np.repeat(np.arange(len(strata)), high - low)
            latest = low[curve] + index_within_runs(high - low)
            return curve, sets.time[latest], latest
        times = curves.validate_times(times)
        curves.check_size(len(strata), len(times))
        curve, time = np.repeat(np.arange(len(strata)), len(times)), np.tile(times, len(strata))
        snapped = snap_to_events(time, sets.time)
        latest = curves.find_latest_entry(sets.stratum, sets.time, strata[curve], snapped)
        return curve, time, latest

    @np.errstate(over="ignore", invalid="ignore")
    def _compute_hazards(
        self, x: Floats, offset: Floats, curve: Codes, sets: Codes
    ) -> tuple[Floats, Floats]:
        """Compute cumulative hazards and their errors. `x` is centred within its strata."""
        cox, parameters = self.likelihood, self.parameters
        centred = self.matrix.values - parameters.extras["strata_means"][self.obs.strata]
        centred, coef = cox.select_estimable(centred, self.estimate)
        steps = cox.compute_log_hazards(centred @ coef)
        strata = self.obs.risk_sets.stratum[cox.root_sets]
        objective = CoxObjectiveFunction(cox.graph, centred)
        objective.compute_derivatives(coef)
        # The running mean of the risk sets' means, each weighted by its step in the hazard.
        means = objective.means[cox.graph.roots].T.copy()
        totals = curves.accumulate_log_sums(steps, strata)
        weights = np.exp(steps - totals)
        for column in means:
            solve_recurrence((1 - weights) * is_same_as_previous(strata), weights * column, column)
        squares = curves.accumulate_log_sums(2 * steps - np.log(cox.graph.root_weight), strata)
        root = np.searchsorted(cox.root_sets, sets, "right") - 1
        eta = parameters.compute_linear_predictor(x) + offset
        hazard = np.exp(eta[curve] + np.where(sets < 0, -np.inf, totals[root]))
        relative_variance = np.exp(squares - 2 * totals)[root]
        assert parameters.root is not None
        x = cox.select_estimable(x, self.estimate)[0]
        for direction in parameters.root.T:
            relative_variance += ((x @ direction)[curve] - (direction @ means)[root]) ** 2
        return hazard, hazard * np.sqrt(relative_variance)
