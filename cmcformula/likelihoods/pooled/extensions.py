"""Pooled versions of the attributes and methods that model classes add to a `Fit`."""

from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_flag
from cmcformula.inference.pooling import pool_chi_squared, pool_scalars
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.interfaces.inference import compute_critical_value
from cmcformula.likelihoods.least_squares.results import FStatistic


class PooledExtensions(Fitted):
    """A member is exposed only if the fits in `imputations` have an extension of that name."""

    def _collect_values(self, name: str) -> Any:
        return np.array([getattr(model, name) for model in self.imputations])

    @property
    def sigma(self) -> float:
        return float(np.sqrt(np.mean(self._collect_values("sigma") ** 2)))

    @property
    def r_squared(self) -> Any:
        return self._pool_r_squared("r_squared")

    @property
    def adj_r_squared(self) -> Any:
        return self._pool_r_squared("adj_r_squared")

    @np.errstate(invalid="ignore", divide="ignore")
    def _pool_r_squared(self, name: str) -> Any:
        """Average Fisher's z of the roots, as mice does, or the values if any is negative."""
        values, first = self._collect_values(name), getattr(self.imputations[0], name)
        transformed = np.tanh(np.arctanh(np.sqrt(values)).mean(axis=0)) ** 2
        pooled = np.where((values < 0).any(axis=0), values.mean(axis=0), transformed)
        return pd.Series(pooled, first.index, name=name) if pooled.ndim else float(pooled)

    @property
    def f_statistic(self) -> FStatistic:
        null_x = self.matrix.values[:, : self.design.intercept]
        return FStatistic(*self.inference.test_submodel(null_x))  # type: ignore[attr-defined]

    @property
    def concordance(self) -> float:
        return float(self._collect_values("concordance").mean())

    @property
    def concordance_se(self) -> float:
        return float(pool_scalars(*map(self._collect_values, ("concordance", "concordance_se")))[1])

    @property
    def singular(self) -> bool:
        return bool(self._collect_values("singular").any())

    @property
    def reml(self) -> bool:
        return self.likelihood.reml

    def ranef(self, std_error: bool = False) -> dict[str, pd.DataFrame]:
        """Return the mean conditional modes or, with `std_error`, their total deviations."""
        models: Any = self.imputations
        modes, errors = ([model.ranef(flag) for model in models] for flag in (False, True))
        index = int(validate_flag("std_error", std_error))
        for group, table in modes[0].items():
            values = (np.array([tables[group] for tables in part]) for part in (modes, errors))
            table[:] = pool_scalars(*values)[index]
        return modes[0]

    def varcorr(self) -> pd.DataFrame:
        """Return the mean variances and covariances, with their deviations and correlations."""
        models: Any = self.imputations
        tables = [model.varcorr() for model in models]
        table = tables[0].assign(vcov=np.mean([each["vcov"] for each in tables], axis=0))
        variances = table[table["var2"].isna()]
        deviations = {(g, v): np.sqrt(x) for g, v, x in variances[["grp", "var1", "vcov"]].values}
        rows = table[["grp", "var1", "var2", "vcov"]].values
        with np.errstate(invalid="ignore", divide="ignore"):
            sdcor = [
                np.sqrt(x) if pd.isna(b) else x / (deviations[g, a] * deviations[g, b])
                for g, a, b, x in rows
            ]
        return table.assign(sdcor=sdcor)

    def cox_zph(self, transform: str = "km", terms: bool = True) -> pd.DataFrame:
        """Pool the imputations' tests of proportional hazards, as ``mice::D2`` does."""
        models: Any = self.imputations
        table, *_ = tables = [model.cox_zph(transform, terms) for model in models]
        statistics = np.array([each["chisq"] for each in tables])
        table["chisq"], table["p"] = pool_chi_squared(statistics, table["df"].to_numpy(float))
        return table

    @np.errstate(invalid="ignore", divide="ignore")
    def survfit(self, newdata: Any = None, times: Any = None, level: float = 0.95) -> pd.DataFrame:
        """Pool the survival curves of the imputations on the log cumulative hazard scale."""
        models: Any = self.imputations
        tables = [model.survfit(newdata, times, level) for model in models]
        hazards = np.array([table["cumhaz"] for table in tables])
        errors = np.array([table["std_error"] / table["surv"] for table in tables])
        log_hazard, log_error = pool_scalars(np.log(hazards), errors / hazards)
        hazard = np.exp(log_hazard)
        error = np.where(hazard == 0, 0, hazard * log_error)
        half_width = compute_critical_value(level) * error
        return tables[0].assign(
            surv=np.exp(-hazard),
            std_error=np.exp(-hazard) * error,
            conf_low=np.exp(-hazard - half_width),
            conf_high=np.exp(np.minimum(half_width - hazard, 0)),
            cumhaz=hazard,
        )
