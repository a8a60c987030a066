"""The exact conditional likelihood of matched sets, on arrays."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cmcformula.errors import CmcError
from cmcformula.formula import Design, ModelMatrix
from cmcformula.formula.coding.binary_response import validate_binary_labels
from cmcformula.likelihoods.rows import Codes, Mask
from cmcformula.likelihoods.survival.clogit.results import ClogitFitted
from cmcformula.likelihoods.survival.kernel.graph import (
    GraphStage,
    RiskSetGraph,
    build_graph,
    index_within_runs,
)
from cmcformula.likelihoods.survival.likelihood import Conditional, ConditionalFoldScorer
from cmcformula.likelihoods.survival.prediction import ClogitPrediction
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.wording import Wording

# The maximum graph node count: cases times controls, summed over the sets with several cases.
_MAX_PAIRS = 10_000_000


@dataclass(frozen=True)
class Clogit(Conditional):
    """`obs.y` is (1, case), as for equal follow-up times. `obs.groups` are the matched sets, in
    which each repeat of a set in a resample has a separate code."""

    name = "conditional logistic"
    takes = frozenset({"strata"})
    wording = Wording(
        model="conditional logistic regression",
        family="clogit",
        function="clogit",
        unit="case",
        best="the highest conditional likelihood",
        ratio="Odds ratio",
        sentences=("The conditional likelihood of the matched sets was exact.",),
    )

    def rows(self, design: Design) -> EventRows:
        label, y = design.response_label, design.response
        validate_binary_labels(label, design.response_levels or (), design.response_kind)
        if y.ndim > 1 or len(design.response_levels or ()) > 2 or not np.isin(y, (0, 1)).all():
            raise CmcError(
                f"clogit needs a response that is 1 for a case and 0 for a control, which {label} "
                f"is not; specify the value of a case, as in I({label} == 2)"
            )
        if design.strata is None:
            raise CmcError("clogit needs the matched sets in the formula, as in + strata(set)")
        response = np.column_stack([np.ones(len(y)), y])
        rows = self.build_event_rows(design, response, design.strata.codes)
        sets, is_used = replace(self, obs=rows), rows.weights > 0
        if not np.allclose(rows.weights[is_used], sets.set_weights[rows.blocks[is_used]], 1e-12, 0):
            raise CmcError(
                "the exact conditional likelihood has a weight for each matched set, but the "
                "weights differ within sets; use one weight per set, or repeat rows"
            )
        if not sets.has_contrast.any():
            raise CmcError(
                f"no set of {design.strata.name} has both a case and a control in {label}, so "
                "there is nothing to fit; strata() must name the matched sets"
            )
        cases, controls = sets.counts
        if (pairs := int((cases * controls)[cases > 1].sum())) > _MAX_PAIRS:
            raise CmcError(
                f"the sets are too large for the exact likelihood: they have {pairs:,} pairs of a "
                f"case and a control, and the limit is {_MAX_PAIRS:,}. With sets this large, a "
                "binomial glm with the sets as a factor gives nearly the same estimates"
            )
        return rows

    @cached_property
    def counts(self) -> tuple[Codes, Codes]:
        """The numbers of cases and of controls in each set."""
        obs = self.obs
        cases, rows = (np.bincount(obs.blocks, kind) for kind in (obs.is_event, obs.weights > 0))
        return cases.astype(np.intp), (rows - cases).astype(np.intp)

    @property
    def has_contrast(self) -> Mask:
        return np.minimum(*self.counts) > 0

    @property
    def set_weights(self) -> Floats:
        return np.bincount(self.obs.blocks, self.obs.weights) / np.maximum(np.add(*self.counts), 1)

    @cached_property
    def blocks(self) -> Codes:
        sets, contrast = self.obs.blocks, self.has_contrast
        return np.where(contrast[sets] & (self.obs.weights > 0), np.cumsum(contrast)[sets] - 1, -1)

    @cached_property
    def graph(self) -> RiskSetGraph:
        """Node t of a set's run in stage c sums the (c + 1)-subsets of its first c + t + 1 rows.

        The cases are sorted last, so the observed subset exits each run at its last node.
        """
        contrast, rows = self.has_contrast, np.flatnonzero(self.blocks >= 0)
        (cases, controls), weights = (n[contrast] for n in self.counts), self.set_weights[contrast]
        rows = rows[np.argsort(2 * self.blocks[rows] + self.obs.is_event[rows], kind="stable")]
        first_row = np.cumsum(cases + controls) - cases - controls
        stages, sets, n_nodes = [], np.arange(len(cases)), 1
        first_node = np.zeros(len(cases), np.intp)
        for stage in range(cases.max(initial=0)):
            sets = sets[cases[sets] > stage]
            lengths = controls[sets] + 1
            node_sets, index = np.repeat(sets, lengths), index_within_runs(lengths)
            stages.append(
                GraphStage(
                    linked=index > 0,
                    row=rows[first_row[node_sets] + stage + index],
                    source=first_node[node_sets] + index if stage else 0,
                    edge_weight=weights[node_sets] * (index == controls[node_sets]),
                )
            )
            first_node[sets] = n_nodes + np.cumsum(lengths) - lengths
            n_nodes += len(node_sets)
        return build_graph(stages, first_node + controls, weights, self.obs.offset)

    def compute_expected_events(self, eta: Floats) -> Floats:
        """Compute each row's probability of being a case, given the case count of its set."""
        is_determined = (self.blocks < 0) & (self.obs.weights > 0)
        return np.where(is_determined, self.obs.y[:, -1], super().compute_expected_events(eta))

    def make_fold_scorer(self) -> ConditionalFoldScorer:
        return _ClogitFoldScorer(self)

    def make_fitted(self, design: Design, matrix: ModelMatrix, estimate: Any) -> ClogitFitted:
        return ClogitFitted(self, design, matrix, estimate)

    def make_prediction_model(self) -> ClogitPrediction:
        return ClogitPrediction(self.name)


class _ClogitFoldScorer(ConditionalFoldScorer):
    weights_repeat_groups = True

    @property
    def stratification_values(self) -> Floats:
        return self.likelihood.has_contrast[self.likelihood.obs.blocks].astype(float)
