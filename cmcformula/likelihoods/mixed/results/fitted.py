"""A fitted mixed model, with lme4's accessors of its random effects."""

from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_flag
from cmcformula.formula import RandomTerm
from cmcformula.likelihoods.fitted import Components, FitStatistics, Fitted
from cmcformula.likelihoods.mixed.random_effects.structure import VarianceComponent
from cmcformula.likelihoods.mixed.results.diagnostics import MixedDiagnostics
from cmcformula.likelihoods.mixed.results.formatter import MixedFormatter
from cmcformula.likelihoods.mixed.results.inference import MixedInference
from cmcformula.likelihoods.mixed.results.r_squared import compute_r_squared
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.likelihood import Mixed, MixedEstimate  # noqa: F401


class FittedRandomTerm(NamedTuple):
    """`name` is the grouping factor's, with lme4's numeric suffix if several terms use it."""

    name: str
    spec: RandomTerm
    component: VarianceComponent

    @property
    def deviations(self) -> Floats:
        return np.sqrt(self.component.covariance.diagonal())

    @property
    def correlations(self) -> Floats:
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.component.covariance / np.outer(self.deviations, self.deviations)


class MixedFitted(Fitted["Mixed", "MixedEstimate"]):
    components = Components(MixedInference, MixedDiagnostics, MixedFormatter)
    extensions = ("ranef", "varcorr", "sigma", "singular", "reml", "r_squared")

    @property
    def sigma(self) -> float:
        """The residual standard deviation; 1 for a binomial or Poisson model."""
        return self.estimate.solution.sigma

    @property
    def singular(self) -> bool:
        """Whether a variance is 0 or a correlation is 1 or -1, as lme4's ``isSingular``."""
        return self.estimate.solution.is_singular

    @property
    def reml(self) -> bool:
        """Whether the fit is by REML, so that `loglik` is the restricted log-likelihood."""
        return self.likelihood.reml

    @property
    def r_squared(self) -> pd.Series:
        """The "marginal" R-squared of the fixed terms, and the "conditional" one of all terms."""
        return pd.Series(self._r_squared, ["marginal", "conditional"], name="r_squared", copy=True)

    @cached_property
    def _r_squared(self) -> Floats:
        return compute_r_squared(self)

    @cached_property
    def statistics(self) -> FitStatistics:
        size, df = super().statistics[:2]
        df -= self.likelihood.extra_parameters
        return FitStatistics(size, df, df + size, self.sigma**2)

    @cached_property
    def random(self) -> list[FittedRandomTerm]:
        """The random terms in lme4's order, which has the most levels first."""
        pairs = list(zip(self.design.random, self.estimate.solution.components, strict=True))
        counts = [len(term.levels) for term, _ in pairs]
        if counts != sorted(counts, reverse=True):
            pairs = sorted(pairs, key=lambda pair: len(pair[0].levels))[::-1]
        groups = [term.group for term, _ in pairs]
        repeats = [groups[:index].count(group) for index, group in enumerate(groups)]
        return [
            FittedRandomTerm(term.group + f".{repeat}" * bool(repeat), term, component)
            for repeat, (term, component) in zip(repeats, pairs, strict=True)
        ]

    def ranef(self, std_error: bool = False) -> dict[str, pd.DataFrame]:
        """Return the conditional modes of the random effects, as lme4's ``ranef``.

        There is a table for each grouping factor, with a row per level and a column per effect.
        With `std_error`, the tables hold the conditional standard deviations instead.
        """
        std_error = validate_flag("std_error", std_error)
        tables: dict[str, list[pd.DataFrame]] = {}
        for _, term, component in self.random:
            values = np.sqrt(component.effect_variances) if std_error else component.effects
            levels = pd.Index(term.levels, name=term.group)[component.levels]
            tables.setdefault(term.group, []).append(pd.DataFrame(values, levels, term.names))
        return {group: pd.concat(parts, axis=1) for group, parts in tables.items()}

    def varcorr(self) -> pd.DataFrame:
        """Return the variance components, as lme4's ``as.data.frame(VarCorr(fit))``.

        A row with no `var2` has a variance in `vcov` and a standard deviation in `sdcor`. The
        others have a covariance and a correlation. `grp` is the grouping factor, or "Residual".
        """
        rows: list[tuple[str, str | None, str | None, float, float]] = []
        for term in self.random:
            group, names, covariance = term.name, term.spec.names, term.component.covariance
            for i, name in enumerate(names):
                rows.append((group, name, None, covariance[i, i], term.deviations[i]))
            for i, j in combinations(range(len(names)), 2):
                rows.append((group, names[i], names[j], covariance[i, j], term.correlations[i, j]))
        if self.likelihood.is_linear:
            rows.append(("Residual", None, None, self.sigma**2, self.sigma))
        return pd.DataFrame(rows, columns=["grp", "var1", "var2", "vcov", "sdcor"])
