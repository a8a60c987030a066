"""Binding a likelihood to the rows of a design, or to a subset of its rows."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cmcformula.errors import CmcError
from cmcformula.formula import Design
from cmcformula.inference.covariance import drop_nested_dimensions
from cmcformula.likelihoods.messages import describe_model
from cmcformula.likelihoods.rows import RobustSpec
from cmcformula.likelihoods.sandwich import SandwichEstimator
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.likelihood import Likelihood

ROBUST_FEATURES = frozenset({"cluster", "survey_weights", "survey_strata"})


def bind_design[L: Likelihood](likelihood: L, design: Design, robust: bool = False) -> L:
    """Return `likelihood` with the rows of `design`.

    ``obs.robust`` is set if the design has `ROBUST_FEATURES`, or if `robust` is true in this call
    or was when `likelihood` was bound before.
    """
    design.validate_features(describe_model(likelihood), likelihood.takes | ROBUST_FEATURES)
    if (weights := design.survey_weights) is not None:
        # Survey weights become the prior weights, scaled as in svyglm.
        design = replace(design, weights=weights / design.compute_mean_survey_weight())
    obs = likelihood.rows(design)
    previous = likelihood.obs and likelihood.obs.robust
    robust = robust or bool(previous and previous.is_explicit)
    if not (robust or design.features & ROBUST_FEATURES):
        return replace(likelihood, obs=obs)
    if design.clusters:
        codes = drop_nested_dimensions([each.codes for each in design.clusters], obs.weights)
        crossed = np.column_stack(codes) if len(codes) > 1 else None
        obs = replace(obs, groups=codes[0], crossed_clusters=crossed)
    spec = RobustSpec(robust, design.survey_strata)
    likelihood = replace(likelihood, obs=replace(obs, robust=spec))
    if (estimator := SandwichEstimator(likelihood)).n_clusters < 2:
        if likelihood.obs.survey_strata:
            raise CmcError(
                "survey errors need a stratum with two or more sampling units, and these rows "
                "have one in each; widen subset=, or omit survey_strata="
            )
        raise CmcError(
            f"robust errors need two or more {estimator.unit}s, and these rows have one"
            + "; omit cluster=, or use robust=True" * bool(design.clusters)
        )
    return likelihood


def take_rows[L: Likelihood](
    likelihood: L, indices: NDArray[Any], weights: Floats | None = None
) -> L:
    """Return `likelihood` on the rows at `indices`, which may repeat, with any new `weights`.

    For a resample of a stratified survey, new weights are those of `Cases.draw_resample`.
    """
    original, obs = likelihood.obs, likelihood.obs.take(indices)
    if weights is not None and original.survey_strata and not original.is_whole_sample(indices):
        obs = replace(obs, robust=replace(obs.robust, strata=obs.robust.strata.mark_replicate()))
    return replace(likelihood, obs=obs if weights is None else replace(obs, weights=weights))
