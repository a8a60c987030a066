"""Builds a survey's sampling units and strata from cluster= and survey_strata=."""

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula.coding.encoding import RowIndexer
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.design.clusters import ClusterArgument
from cmcformula.formula.design.groups import Groups
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.inference.strata import SurveyStrata


def build_survey_design(
    frame: EvaluationFrame,
    rows: RowIndexer,
    cluster: ClusterArgument | None,
    strata: ClusterArgument | None,
) -> tuple[tuple[Groups, ...], SurveyStrata]:
    """Return the clusters and strata of `rows`. A cluster label is nested in its stratum.

    The design has every labelled row of `frame`, so that `rows` are a domain of it.
    """
    _validate_dimensions(cluster, strata)
    variables = [*argument.variables for argument in (strata, cluster) if argument]
    is_labelled = np.ones(frame.n_rows, bool)
    for variable in variables:
        is_labelled &= ~variable.to_labels(frame).is_missing()
    design_rows, indices = np.flatnonzero(is_labelled), (is_labelled.cumsum() - 1)[rows]
    groups = Groups("", ("",), np.zeros(len(design_rows), np.intp))
    if strata:
        (groups,) = strata.build_groups(frame, design_rows)
    clusters, unit_strata = [], groups.codes
    if cluster:
        nested = ClusterArgument(cluster.label, None, dimensions=(tuple(variables),))
        (units,) = nested.build_groups(frame, design_rows)
        clusters.append(units.take_rows(indices))
        unit_strata = groups.codes[np.unique(units.codes, return_index=True)[1]]
    present, codes = np.unique(groups.codes[indices], return_inverse=True)
    unit_counts = np.bincount(unit_strata)[present]
    if strata and (labels := [groups.levels[code] for code in present[unit_counts == 1]]):
        raise CmcError(
            f"{strata.label} has only one sampling unit in the strata {format_items(labels)}, so "
            "the variance there is undefined. Merge each with a similar stratum, keeping the "
            "cluster labels distinct. To analyse a subpopulation, pass all rows and subset="
        )
    return tuple(clusters), SurveyStrata(codes, unit_counts)


def _validate_dimensions(cluster: ClusterArgument | None, strata: ClusterArgument | None) -> None:
    if cluster and len(cluster.dimensions) > 1:
        raise CmcError(
            "with survey_weights, cluster names the primary sampling units, but it has "
            f"{len(cluster.dimensions)} dimensions; pass only the first stage, which is all that "
            "svyglm uses without a finite population correction"
        )
    if strata and len(strata.dimensions) > 1:
        raise CmcError(
            f"survey_strata has {len(strata.dimensions)} dimensions; pass only the strata of the "
            "first stage, or write 'a:b' for a stratum for each combination"
        )
