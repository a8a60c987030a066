"""A fitted model, with R's generic methods."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.aliases import FIT_RULES, INTERVAL_RULES, PREDICT_RULES, accept_aliases
from cmcformula.arguments import validate_flag, validate_fraction, validate_option
from cmcformula.errors import CmcError, ResponseWarning, emit_warning
from cmcformula.formula import Design
from cmcformula.formula.design.imputed import update_design
from cmcformula.formula.design.model_frame import ROW_ARGUMENTS
from cmcformula.formula.evaluation.data import to_dataframe
from cmcformula.likelihoods.fitted import Fitted, attach_data, collect_extension_names
from cmcformula.likelihoods.fitting import fit_model
from cmcformula.likelihoods.interfaces.inference import count_fitted_parameters
from cmcformula.likelihoods.messages import describe_model, raise_unsupported
from cmcformula.likelihoods.registry import resolve_likelihood
from cmcformula.likelihoods.weight_checks import validate_frequency_weights
from cmcformula.models.postestimation import anova, model_checks, prediction, scopes
from cmcformula.models.postestimation.data_scores import DataScores, FittedWeights, score_new_data
from cmcformula.models.postestimation.effects import compute_effects
from cmcformula.models.postestimation.marginal_means.estimation import compute_marginal_means
from cmcformula.models.postestimation.marginal_means.tables import MarginalMeans
from cmcformula.models.postestimation.vif import compute_vif
from cmcformula.models.results.provenance import SelectionProvenance
from cmcformula.models.serialization.model_file import write_model_file
from cmcformula.models.serialization.saved_model import serialize_model
from cmcformula.models.tables.builder import TableBuilder
from cmcformula.report.document import Block, Paragraph, Summary, SummaryMixin
from cmcformula.report.formatting.anova_table import AnovaTable
from cmcformula.report.formatting.estimate_table import EstimateTable
from cmcformula.report.formatting.publication_table import PublicationTable
from cmcformula.report.plots.effects import plot_effects

_DESIGN_ARGUMENTS = ("data", *ROW_ARGUMENTS)
FIT_KINDS = ("diagnostics", "coefficients", "effects")


class _UnsupportedMemberError(CmcError, AttributeError):
    """Raised on access to an attribute that only other model classes define."""


class Fit(SummaryMixin):
    """A fitted model, from `glm`, `step` or `Selection.select`.

    Values and labels match R's. Per-row results have the data's index. The types and methods
    described here are a GLM's; other model classes have different types, and may add methods.

    Attributes
    ----------
    formula : str
        The expanded formula, in valid R syntax.
    terms : tuple of str
    family : Family
    size : int
        The rank, excluding the intercept.
    deviance, loglik, aic, bic : float
        All but the deviance are NaN for a quasi family.
    dispersion : float
        Pearson's estimate, or 1 where the family fixes it.
    theta : float or None
        The negative binomial's shape.
    nobs, rank, df_residual, df_null : int
        `nobs` counts the rows with positive weight.
    converged : bool
    iterations : int
    path : DataFrame or None
        The steps taken, if the model came from `step`.
    """

    def __init__(
        self,
        model: Fitted,
        path: pd.DataFrame | None = None,
        provenance: SelectionProvenance | None = None,
    ) -> None:
        design, estimate = model.design, model.estimate
        self._model, self.path, self._provenance = model, path, provenance
        self.formula, self.terms = design.formula, model.layout.term_labels
        self.family, self.nobs = model.likelihood.family_argument, model.likelihood.nobs
        self.size, self.df_residual, self.df_null, self.dispersion, self.theta = model.statistics
        self.rank, self.deviance, self.loglik = estimate.rank, estimate.deviance, estimate.loglik
        self.aic = model.inference.compute_information_criterion(2)
        self.bic = model.inference.compute_information_criterion(float(np.log(self.nobs)))
        self.converged, self.iterations = estimate.converged, estimate.iterations

    @property
    def aicc(self) -> float:
        """AIC corrected for small samples; inf unless `nobs` exceeds the parameter count plus 1."""
        k = count_fitted_parameters(self._model)
        return self.aic + (2 * k * (k + 1) / (self.nobs - k - 1) if self.nobs > k + 1 else np.inf)

    @property
    def coef(self) -> pd.Series:
        """The coefficients; NaN where a column is aliased."""
        names = self._model.layout.names
        return pd.Series(self._model.estimate.coef, names, name="estimate", copy=True)

    @property
    def vcov(self) -> pd.DataFrame:
        """The covariance matrix of the coefficients."""
        names = self._model.layout.names
        return pd.DataFrame(self._model.inference.covariance, names, names, copy=True)

    @property
    def null_deviance(self) -> float:
        """The deviance with only the offset and, if the model has one, the intercept."""
        return self._model.null_deviance

    @property
    def fitted(self) -> pd.Series | pd.DataFrame:
        """The fitted means; for `coxph` and `clogit`, as in R, the centred linear predictor."""
        return self._build_row_series(self._model.diagnostics.compute_fitted_values(), "fitted")

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings about this fit, such as separation, aliasing or overdispersion."""
        return tuple(map(str, self._model.warnings))

    @property
    def imputations(self) -> tuple[Fit, ...]:
        """The fit to each completed frame, if this fit is pooled; otherwise empty."""
        return tuple(Fit(model, provenance=self._provenance) for model in self._model.imputations)

    def model_matrix(self) -> pd.DataFrame:
        """Return R's ``model.matrix``; if pooled, each imputation's, under an outer index level."""
        if matrices := [fit.model_matrix() for fit in self.imputations]:
            return pd.concat(dict(enumerate(matrices)), names=["imputation"])
        design = self._model.design
        matrix = design.build_matrix()
        return pd.DataFrame(matrix.values, design.index, list(matrix.names), copy=True)

    @accept_aliases(PREDICT_RULES)
    def predict(
        self,
        newdata: Any = None,
        type: str | None = None,
        se_fit: bool = False,
        *,
        unseen: str = "error",
        **options: Any,
    ) -> pd.Series | pd.DataFrame:
        """Compute predictions, as R's ``predict.glm`` does.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the training rows. Offsets are read from it, and a row with a missing value
            gives NaN.
        type : {"link", "response", "terms"}
            The linear predictor (the default), the mean, or each term's centred contribution.
        se_fit : bool
            Return the columns ``fit`` and ``se_fit``.
        unseen : {"error", "nan"}
            How to handle a row with a factor level or stratum that is not in the training rows.
        """
        table = self._predict_rows(newdata, type, se_fit, unseen, options)
        return self._model.design.pad_dropped_rows(table) if newdata is None else table

    def _predict_rows(
        self, newdata: Any, type: str | None, se_fit: bool, unseen: str, options: dict[str, Any]
    ) -> Any:
        model, predictor = self._model, prediction.Predictor.from_fitted(self._model)
        unseen = validate_option("unseen", unseen, ("error", "nan"))
        predict = partial(predictor.predict, type=type, se_fit=se_fit, options=options)
        if newdata is None:
            x = model.matrix.values
            return prediction.predict_training_rows(model.design, x, options, predict)
        return predict(predictor.build_new_rows(newdata, type, unseen, options))

    def score_data(
        self,
        newdata: Any,
        times: Any = None,
        *,
        weights: Any = None,
        unseen: str = "error",
        **options: Any,
    ) -> DataScores:
        """Score the predictions for `newdata`: discrimination, calibration and squared error.

        Parameters
        ----------
        newdata : DataFrame
            It has the response, which is coded as in the fit, and any offsets and weights. Rows
            with a missing value are dropped and counted.
        times : float or list of float, optional
            For a Cox model, the times of the absolute risks; by default, the median event time.
        weights : str or array, optional
            By default, the fit's expression for its weights. ``weights=1`` gives equal weights.
        unseen : {"error", "nan"}
            With "nan", rows with an unseen level are dropped.
        **options
            `exposure` and `random`, as in `predict`.
        """
        model, arguments = self._model, (newdata, times, weights, unseen, options)
        predictor = prediction.Predictor.from_fitted(model)
        fitted_weights = FittedWeights.from_design(model.design)
        return score_new_data(predictor, fitted_weights, *arguments, likelihood=model.likelihood)

    def residuals(self, type: str | None = None, *, seed: Any = None) -> pd.Series | pd.DataFrame:
        """Compute residuals, as R's ``residuals`` does.

        Parameters
        ----------
        type : {"deviance", "pearson", "working", "response", "partial", "quantile"}
            "quantile" residuals are standard normal if the model is true. They are randomised for
            a discrete response and for a mixed model.
        seed : int or numpy Generator, optional
            The random seed of quantile residuals.
        """
        diagnostics = self._model.diagnostics
        if not (types := diagnostics.residual_types):
            raise_unsupported(self._model.likelihood, "a residual")
        if (kind := prediction.resolve_prediction_type(type, types)) == "partial":
            working = self._build_row_series(diagnostics.compute_residuals("working"), "residual")
            return self.predict(type="terms") + working.to_numpy()[:, None]
        if kind == "quantile":
            values = diagnostics.draw_quantile_residuals(model_checks.spawn_generator(seed))
            return self._build_row_series(values, "residual")
        return self._build_row_series(diagnostics.compute_residuals(kind), "residual")

    def simulate(self, nsim: int = 1, seed: Any = None) -> pd.DataFrame:
        """Draw `nsim` responses from the fitted distribution, as R's ``simulate`` does.

        The result has a row for each training row, and the columns sim_1, sim_2 and so on. For a
        ``cbind`` response they hold the successes. A mixed model draws new random effects for each.
        """
        return model_checks.simulate_responses(self._model, nsim, seed)

    def check_assumptions(self) -> EstimateTable:
        """Test dispersion, excess zeros, proportional hazards or proportional odds, as they apply.

        Returns
        -------
        DataFrame
            A row for each test, with the columns estimate (the Pearson dispersion, or observed over
            expected zeros), statistic (chi-squared on df, or else a normal deviate), df, p_value
            and failed (at the 5% level). Its printout gives the remedy for each failure.
        """
        return model_checks.build_assumption_table(self._model)

    @accept_aliases(INTERVAL_RULES)
    def confint(self, level: float = 0.95, method: str | None = None) -> pd.DataFrame:
        """Compute confidence intervals for the coefficients.

        `method` is "profile" (the default), as R's ``confint``, or "wald", as ``confint.default``.
        Both use normal quantiles. Under separation, a profile limit can be infinite.
        """
        level = validate_fraction("level", level)
        methods = self._model.inference.interval_methods
        method = methods[0] if method is None else validate_option("method", method, methods)
        limits = self._model.inference.compute_intervals(level, method)
        columns = [f"{100 * tail:.6g} %" for tail in ((1 - level) / 2, (1 + level) / 2)]
        return pd.DataFrame(limits, self._model.layout.names, columns)

    def anova(self, *others: Fit, test: str | None = "auto") -> AnovaTable:
        """Compute an analysis of deviance of the terms in sequence, or of this model and `others`.

        `test` is "Chisq" (or "LRT"), "F", "Rao", "Cp" or None. By default it is "F" if the
        dispersion is estimated and "Chisq" otherwise.
        """
        if not all(isinstance(other, Fit) for other in others):
            raise CmcError(
                "anova compares fitted models; pass test by keyword, as in anova(test='Chisq')"
            )
        if not others:
            return self._model.inference.test_sequential_terms(test)
        for other in others:
            anova.check_comparable(self._model, other._model)
        return self._model.inference.compare_models([other._model for other in others], test)

    def drop1(self, scope: Any = None, test: str | None = None, k: float = 2) -> AnovaTable:
        """Drop each term in turn, as R's ``drop1`` does.

        `scope` is a formula or a list of terms; by default, those that are no interaction's margin.
        `test` is "Chisq" (or "LRT"), "F" or "Rao". `k` is the AIC's penalty per coefficient.
        """
        anova.check_penalty(k)
        design = self._model.design
        terms = scopes.find_droppable_terms(design.terms)
        if scope is not None:
            scope_terms = scopes.parse_scope(design, scope)
            scopes.check_term_subset(scope_terms, design.terms, "the scope", "the model")
            terms = [design.terms[design.find_term(term.label)] for term in scope_terms]
        return anova.drop1(self._model, terms, test, k)

    def add1(
        self, scope: Any, test: str | None = None, k: float = 2, *, data: Any = None
    ) -> AnovaTable:
        """Add each term of `scope`, such as ``"~ . + x"`` or ``"~ .^2"``, as R's ``add1`` does.

        `test` and `k` are as in `drop1`. `data` is the training data, which an unpickled fit
        requires to add new variables.
        """
        anova.check_penalty(k)
        model = attach_data(self._model, data)
        upper = scopes.parse_scope(model.design, scope)
        if not (terms := scopes.find_addable_terms(model.design.terms, upper)):
            raise CmcError(
                "the scope has no terms to add; pass a scope such as '~ . + x' or '~ .^2'"
            )
        return anova.add1(model, terms, test, k)

    @accept_aliases(FIT_RULES)
    def update(
        self,
        formula: str | None = None,
        *,
        family: Any = None,
        link: str | None = None,
        **options: Any,
    ) -> Fit:
        """Refit with a changed formula, such as ``". ~ . - x + z"``, family or link.

        `data`, `weights`, `offset`, `exposure` and `subset` may be changed too, and None removes
        any except `data`. As in R, the complete rows are recomputed, so dropping an incomplete
        column can add rows; but a fit from a selection keeps its rows, unless `data` differs from
        the training data. An unpickled fit requires `data` to add new variables. `firth` is as in
        `glm`, and by default unchanged.
        """
        changes = {name: options.pop(name) for name in _DESIGN_ARGUMENTS if name in options}
        design, provenance = self._model.design, self._provenance
        if provenance and "data" in changes:
            if attached := _attach_same_data(design, changes["data"]):
                design = attached
                del changes["data"]
            else:
                provenance = None
        if formula is not None or changes:
            formula = ". ~ ." if formula is None else formula
            design = update_design(design, formula, provenance is not None, **changes)
        family = self.family if family is None else family
        if (robust := self._model.obs.robust) and robust.is_explicit:
            options.setdefault("robust", True)
        if "firth" in self._model.extensions:
            options.setdefault("firth", True)
        design = design.declare_weight_type(options.get("weight_type"))
        likelihood = resolve_likelihood(family, design, _DESIGN_ARGUMENTS, link=link, **options)
        model = fit_model(likelihood, design)
        warn_if_sampling_weights(model)
        return emit_fit_warnings(self._derive_fit(model) if provenance else Fit(model))

    @accept_aliases(INTERVAL_RULES)
    def tidy(
        self, exponentiate: bool = False, *, conf_int: bool = False, level: float = 0.95
    ) -> pd.DataFrame:
        """Return a table with one row per coefficient, as broom's ``tidy`` does.

        The columns are term, estimate, std_error, statistic and p_value, and with `conf_int` the
        profile limits conf_low and conf_high. `exponentiate` converts only the estimates and
        limits, to odds or rate ratios.
        """
        conf_int = validate_flag("conf_int", conf_int)
        ci_level = validate_fraction("level", level) if conf_int else None
        exponentiate = validate_flag("exponentiate", exponentiate)
        return self._model.inference.build_coefficient_table(exponentiate, ci_level)

    def glance(self) -> pd.DataFrame:
        """Return the model's statistics as one row, as broom's ``glance`` does."""
        return pd.DataFrame([self._model.formatter.build_glance_row()])

    def vif(self) -> pd.DataFrame:
        """Compute each term's generalised variance inflation factor from `vcov`, like ``car::vif``.

        The columns are `gvif`, which for one coefficient is the usual VIF; `df`, the number of
        coefficients; and `adjusted`, gvif^(1 / (2 df)), the inflation of a standard error.
        """
        return compute_vif(self._model)

    def augment(self, newdata: Any = None, type: str | None = None) -> pd.DataFrame:
        """Return the training rows with fitted values and diagnostics, like broom's ``augment``.

        The added columns are .fitted (on the scale `type`), .resid and .std_resid (deviance
        residuals), .hat, .sigma and .cooksd. With `newdata`, they are .fitted and .se_fit.
        """
        model, predictor = self._model, self._model.likelihood.make_prediction_model()
        types = tuple(kind for kind in predictor.types if kind != "terms")
        kind = prediction.resolve_prediction_type(type, types)
        se_fit = newdata is not None and predictor.has_standard_errors
        predicted = pd.DataFrame(self._predict_rows(newdata, kind, se_fit, "error", {}))
        added = {".fitted" if k == "fit" else f".{k}": v.array for k, v in predicted.items()}
        if newdata is not None:
            return to_dataframe(newdata).assign(**added)
        added.update(model.diagnostics.compute_influence())
        padded = {name: self._build_row_series(v, name).array for name, v in added.items()}
        return model.design.padded_data.assign(**padded)

    def summary(self) -> Summary:
        """Return R's ``summary.glm`` as a Summary, to print, display in a notebook or convert."""
        return self._append_notes(self._model.formatter.format_summary())

    def make_table(
        self,
        *,
        crude: bool = False,
        scale: Mapping[str, float] | None = None,
        labels: Mapping[Any, str] | None = None,
        level: float = 0.95,
        exponentiate: bool | None = None,
        method: str | None = None,
    ) -> PublicationTable:
        """Tabulate each term's test, and each level's counts and ratio to the reference level.

        Parameters
        ----------
        crude : bool
            Add the fit of each term alone, on the same rows.
        scale : dict, optional
            The units of numeric variables: ``{"age": 10}`` gives the ratio per 10 years.
        labels : dict, optional
            The text for columns, terms and (column, level) pairs.
        level : float
            The confidence level.
        exponentiate : bool, optional
            Show ratios, or else coefficients. By default, ratios if the link has them.
        method : str, optional
            As in `confint`, but over 20,000 rows the default is "wald" instead of "profile".
        """
        options: dict[str, Any] = {"scale": scale, "labels": labels, "exponentiate": exponentiate}
        builder = TableBuilder(self._model, level=level, method=method, **options)
        return builder.build_table(crude, self._format_provenance())

    def emmeans(
        self,
        specs: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        type: str | None = None,
        level: float = 0.95,
    ) -> MarginalMeans:
        """Estimate marginal means, as R's ``emmeans`` does; ``.pairs()`` compares them.

        Predictions are averaged with equal weights over the levels of the other factors and
        two-valued columns. Other numeric columns, including an exposure, are at their means.

        Parameters
        ----------
        specs : str or list of str, optional
            The columns whose means are compared, such as "a", ["a", "b"] or "~ a | b".
        by : str or list of str, optional
            The columns that define subgroups, within which ``pairs`` compares.
        at : dict, optional
            A value or list of values for any column, such as ``{"age": [40, 60]}``.
        type : {"link", "response"}
            "link" is the default, except for a multinomial model. "response" back-transforms the
            means; for an ordinal or multinomial model, it averages each category's probability.
        level : float
            The confidence level of the pointwise Wald intervals.

        Returns
        -------
        MarginalMeans
            A DataFrame with the columns of `specs` and `by`, then estimate, std_error, df,
            conf_low and conf_high. A mean that is not estimable is NaN.
        """
        notes = self._format_provenance()
        if self.path is not None and not notes:
            notes = (
                "step selected this model. Tests and intervals do not account for the selection.",
            )
        return compute_marginal_means(self._model, specs, by, at, type, level, notes + self.notes)

    def effects(
        self,
        terms: str | Sequence[str] | None = None,
        *,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
    ) -> dict[str, pd.DataFrame]:
        """Compute response-scale predictions as each term varies; ``plot("effects")`` draws them.

        Terms that use the same columns, and an interaction with its margins, form one effect. Other
        columns are fixed at their median or most frequent level, and an exposure at one unit, so
        that the predictions are rates. ``.attrs["held"]`` lists these values.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms or columns; by default, all.
        at : dict, optional
            For any column, a value at which to fix it, or a list of values at which to evaluate it.
        level : float
            The confidence level of the pointwise intervals.

        Returns
        -------
        dict
            For each effect, such as "age" or "age:sex", a DataFrame of `fit`, `conf_low` and
            `conf_high`, indexed by the values of the effect's columns.
        """
        effects = compute_effects(self._model, terms, level, at)
        for effect in effects.by_term.values():
            varied, reference = {axis.name for axis in effect.axes}, effects.reference_values
            effect.table.attrs["held"] = {k: v for k, v in reference.items() if k not in varied}
        return {name: effect.table for name, effect in effects.by_term.items()}

    def plot(
        self,
        kind: str = "diagnostics",
        *,
        ax: Any = None,
        exponentiate: bool | None = None,
        level: float = 0.95,
        terms: str | Sequence[str] | None = None,
        at: Mapping[str, Any] | None = None,
    ) -> Any:
        """Draw the model with matplotlib, on `ax` if given, and return the Axes.

        Parameters
        ----------
        kind : {"diagnostics", "coefficients", "effects"}
            The four panels of R's ``plot``, which take and return four Axes; the estimates
            of `make_table`, with intervals at `level`; or the `effects` of the
            `terms` with `at`, which take and return an Axes for each panel.
        exponentiate : bool, optional
            Show odds or rate ratios. By default, under the logit and log links.
        """
        if (kind := validate_option("kind", kind, FIT_KINDS)) == "effects":
            return plot_effects(compute_effects(self._model, terms, level, at), ax)
        for name in ("terms",) * (terms is not None) + ("at",) * (at is not None):
            raise CmcError(f"{name} applies only to plot('effects'); omit it")
        if kind == "diagnostics":
            return self._model.diagnostics.plot_diagnostics(ax)
        return TableBuilder(self._model, level=level, exponentiate=exponentiate).plot_estimates(ax)

    def save(self, path: str | PathLike[str], *, data_values: bool = False) -> Path:
        """Write the model to a JSON file, from which `load` can predict, and return its path.

        The file contains no data rows and no code. A failed save leaves an existing file unchanged.

        By default, groups and strata of under 5 rows are omitted and a baseline hazard is
        coarsened, with a DisclosureWarning; a coefficient determined by 1 or 2 cases is an error.
        With ``data_values=True`` the file predicts exactly as the fit does, and is as
        confidential as the data.
        """
        notes = (*self._format_provenance(), *self.notes)
        content = serialize_model(self._model, notes, validate_flag("data_values", data_values))
        return write_model_file(path, content)

    def to_statsmodels(self) -> Any:
        """Convert to statsmodels' ``GLMResults``, with the same estimates and covariance.

        Aliased columns and rows of zero weight are omitted. statsmodels computes the log-likelihood
        and AIC, which differ from R's if a dispersion is estimated. Its null model always has an
        intercept.
        """
        return self._model.diagnostics.to_statsmodels()

    def __getattr__(self, name: str) -> Any:
        """Look up an attribute that is specific to the model class, such as ``ranef``."""
        if name in collect_extension_names():
            if name in self._model.extensions:
                return getattr(self._model, name)
            if any(name in model.extensions for model in self._model.imputations):
                raise _UnsupportedMemberError(
                    f"{name} has no rule for pooling over imputations; use imputations[i].{name}"
                )
            raise _UnsupportedMemberError(
                f"{name} is not defined for {describe_model(self._model.likelihood)}"
            )
        raise AttributeError(f"'Fit' object has no attribute {name!r}", name=name, obj=self)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._model.extensions]

    def __repr__(self) -> str:
        return str(self._append_notes(self._model.formatter.format_brief()))

    def _derive_fit(self, model: Fitted, path: pd.DataFrame | None = None) -> Fit:
        """Wrap `model`, which was derived from this fit, preserving any selection provenance."""
        return Fit(model, path, self._provenance and replace(self._provenance, changed=True))

    def _build_row_series(self, values: Any, name: str) -> Any:
        design = self._model.design
        if isinstance(values, pd.DataFrame):
            return design.pad_dropped_rows(values) if values.index.equals(design.index) else values
        return design.pad_dropped_rows(pd.Series(values, design.index, name=name, copy=True))

    def _format_provenance(self) -> tuple[str, ...]:
        return self._provenance.format_notes() if self._provenance else ()

    def _append_notes(self, blocks: Sequence[Block]) -> Summary:
        notes = (*self._format_provenance(), *self._model.design.notes, *self.notes)
        return Summary([*blocks, *map(Paragraph, notes)])


def _attach_same_data(design: Design, data: Any) -> Design | None:
    """Attach `data` to `design`; return None if its values or row count differ from the source."""
    try:
        attached = design.attach_data(data)
    except CmcError:
        return None
    row_count = len(to_dataframe(data[0] if design.imputations else data))
    return attached if row_count == design.n_input_rows else None


def warn_if_sampling_weights(model: Fitted) -> None:
    """Warn about the weights of a single fit if a selection would reject them."""
    design = model.design
    if "weights" not in design.arguments or design.weight_type is not None:
        return
    try:
        validate_frequency_weights(model.likelihood, model.matrix.values, is_declared=False)
    except CmcError as error:
        emit_warning(str(error), ResponseWarning)


def emit_fit_warnings(fit: Fit, known: Sequence[str] = ()) -> Fit:
    """Emit the warnings of `fit`, except those whose text is in `known`, and return `fit`."""
    for warning in fit._model.warnings:
        if str(warning) not in known:
            emit_warning(str(warning), type(warning))
    return fit
