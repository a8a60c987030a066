"""The class and options of a statsmodels fit, which can be repeated on other columns and rows."""

import copy
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.likelihoods.rows import Codes, Rows

# catch_warnings changes process-wide state, and resamples are fitted in threads.
_WARNINGS_LOCK = threading.Lock()


@dataclass(frozen=True)
class ExternalRows(Rows):
    """`indices` are the rows' indices in the arrays of a `StatsmodelsCall`."""

    indices: Codes
    is_resamplable: bool

    @property
    def blocks(self) -> Codes:
        if not self.is_resamplable:
            raise CmcError(
                "bootstrap, cross-validation, c='cv' and holdout resample independent groups of "
                "rows, but this result's covariance allows for serial or crossed correlation; "
                "resample a result with cov_type='cluster' on one dimension"
            )
        return super().blocks

    @property
    def cluster_codes(self) -> list[Codes]:
        return [] if self.groups is None else [self.groups]


@dataclass(frozen=True, eq=False, repr=False)
class StatsmodelsCall:
    """``model_class(endog, exog, **model_options).fit(**fit_options)``.

    `model_arrays` and `covariance_arrays` are further options, of the constructor and of cov_kwds,
    with an entry for each row of `response`, whose index has the rows' positions in the data.
    `weights_name` is the constructor's name for weights.
    """

    model_class: type
    model_options: Mapping[str, Any]
    fit_options: Mapping[str, Any]
    response: pd.DataFrame
    model_arrays: Mapping[str, Any] = field(default_factory=dict)
    covariance_arrays: Mapping[str, Any] = field(default_factory=dict)
    weights_name: str | None = None
    takes_offset: bool = False
    is_resamplable: bool = True
    #: The last estimate, by a digest of its data. A selection needs the full model's three times.
    cache: dict[bytes, Any] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<call of {self.model_class.__name__}>"

    @property
    def arrays(self) -> dict[str, Any]:
        return {**self.covariance_arrays, **self.model_arrays}

    def fit_results(self, obs: ExternalRows, endog: Any, exog: pd.DataFrame) -> tuple[Any, bool]:
        """Return the statsmodels results on the rows `obs`, and whether the fit converged."""
        # A fit modifies options such as cov_struct and family in place.
        options = copy.deepcopy(dict(self.model_options)) | _take_rows(self.model_arrays, obs)
        if self.weights_name and (obs.weights != 1).any():
            options[self.weights_name] = obs.weights
        if obs.offset.any():
            options["offset"] = obs.offset
        fit_options = dict(self.fit_options)
        if "cov_kwds" in fit_options:
            arrays = _take_rows(self.covariance_arrays, obs)
            fit_options["cov_kwds"] = fit_options["cov_kwds"] | arrays
        failure = f"statsmodels' {self.model_class.__name__} could not fit a model"
        with _WARNINGS_LOCK, warnings.catch_warnings(record=True, action="always") as caught:
            try:
                results = self.model_class(endog, exog, **options).fit(**fit_options)
            except (ValueError, TypeError, ArithmeticError) as error:
                raise CmcError(f"{failure} with the result's options: {error}") from error
        if results is None:
            raise CmcError(f"{failure}: its covariance is singular")
        categories = {warning.category.__name__ for warning in caught}
        return results, categories.isdisjoint({"ConvergenceWarning", "IterationLimitWarning"})


def _take_rows(arrays: Mapping[str, Any], obs: ExternalRows) -> dict[str, Any]:
    """Index `arrays` by the rows of `obs`, in which each repeat of a group is a separate group."""
    taken = {name: np.asarray(values)[obs.indices] for name, values in arrays.items()}
    return taken | {"groups": obs.groups} if "groups" in taken and obs.groups is not None else taken
