"""Builds the first stage of ``cmc(treatment=)``: the selection of the treatment's predictors."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.criteria import AIC, CMC, Criterion
from cmcformula.errors import CmcError
from cmcformula.formula import Design, ImputedDesign, Term
from cmcformula.likelihoods.cases import get_frequency_weights
from cmcformula.likelihoods.fitting import build_selection_loss
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.likelihoods.registry import resolve_likelihood
from cmcformula.selection import Selector
from cmcformula.selection.double_selection import GUARD_CRITERIA, TreatmentProblem
from cmcformula.space import Constraints, build_space
from cmcformula.space.logic import Assignment

# With fewer rows per stratum, a logistic model's stratum effects inflate its likelihood ratios.
_MIN_STRATUM_ROWS = 10


def find_treatment(design: Design, name: Any) -> Term:
    """Resolve the argument `treatment`, which must name a main effect of `design`."""
    if not isinstance(name, str):
        raise CmcError(
            f"treatment must be the name of one term, such as 'dose', not {name!r}; run one "
            "selection for each treatment, with the others in keep="
        )
    term = design.terms[design.find_term(name)]
    if len(term.nodes) > 1:
        raise CmcError(
            f"treatment must be a main effect, not the interaction {term.label}; name one of its "
            "variables, and put the interaction in keep="
        )
    return term


@dataclass(frozen=True)
class TreatmentStage:
    """Derives the selection for the treatment `term` from `response`, which keeps that term."""

    design: Design
    term: Term
    constraints: Constraints
    response: Selector
    primary: Criterion

    def build_problem(self) -> TreatmentProblem:
        """Build the selection in the first of `_list_models` that is defined on these rows."""
        for target, family in self._list_models():
            try:
                selector = self._build_selector(target, family)
            except CmcError as error:
                cause = error
                continue
            names = self.response.space.names
            # An interaction with the treatment can keep a polynomial whole for the response.
            units = {
                unit: names.index(name if name in names else self._find_label(name))
                for unit, name in enumerate(selector.space.names)
                if name and self._is_candidate(name)
            }
            counts_cases = get_frequency_weights(selector.likelihood) is not None
            return TreatmentProblem(self.term.label, selector, units, counts_cases)
        raise CmcError(f"in the selection for the treatment {self.term.label}: {cause}") from cause

    @cached_property
    def _target(self) -> str:
        """The treatment's expression; for a spline or polynomial, that of its variable."""
        node, vector = self.term.nodes[0], self.design.spec.fixed.variables[self.term.label].vector
        return (node.operands[0] if vector.width > 1 and node.operands else node).text

    @cached_property
    def _values(self) -> np.ndarray:
        """The treatment's values or level codes, with a row for each imputation."""
        design = self._update_design(f"I({self._target}) ~ 1")
        return np.array([each.response for each in design.imputations or (design,)])

    def _update_design(self, formula: str) -> Design:
        design = self.design
        if isinstance(design, ImputedDesign):
            design = replace(design, imputer=None)  # both selections use the same imputations
        return design.update_formula(formula, True, weights=None, offset=None, exposure=None)

    def _list_models(self) -> Iterator[tuple[str, str]]:
        """Yield each response expression and family that suits the treatment, best first."""
        target, values = self._target, pd.unique(self._values.ravel())
        if len(values) < 2:
            raise CmcError(f"the treatment {self.term.label} is constant in the rows in use")
        if len(values) == 2:
            codes = f"as.numeric(factor({target}))"
            indicator = f"I({codes} == {self._update_design(f'{codes} ~ 1').response.max():.0f})"
            if not self._has_small_strata:
                yield indicator, "binomial"
            # Least squares has Wald statistics under separation, and conditions on small strata.
            yield f"as.numeric({indicator})", "gaussian"
        elif self.term.factors:
            yield f"I({target})", "multinomial"
        else:
            is_count = values.min() == 0 and not (values % 1).any()
            yield f"I({target})", "quasipoisson" if is_count else "gaussian"

    @property
    def _has_small_strata(self) -> bool:
        strata = self.design.strata
        return strata is not None and len(strata.codes) < _MIN_STRATUM_ROWS * len(strata.levels)

    @cached_property
    def _candidates(self) -> list[str]:
        """The terms that can be in a model with the treatment, and do not involve it."""
        space, columns = self.response.space, set(self.term.nodes[0].iter_names())
        state = Assignment(space.rules.clauses, space.rules.limits)
        return [
            term.label
            for index, term in enumerate(self.design.terms)
            if not columns <= {name for node in term.nodes for name in node.iter_names()}
            and state.probe_literal(space.term_index.index(index) + 1)
        ]

    def _find_label(self, name: str) -> str:
        """Return the label of the term `name`, at any degree; "" if it is no term."""
        with suppress(CmcError):
            return self._degrees.get("".join(name.split())) or (
                self.design.terms[self.design.find_term(name)].label
            )
        return ""

    @cached_property
    def _degrees(self) -> dict[str, str]:
        return {
            "".join(term.format_at_degree(degree).split()): term.label
            for term in self.design.terms
            for degree in range(1, term.degree or 0)
        }

    def _is_candidate(self, name: str) -> bool:
        return self._find_label(name) in self._candidates

    def _build_selector(self, target: str, family: str) -> Selector:
        design, obs, strata = self.design, self.response.obs, []
        if (grouping := design.spec.strata) and len(grouping.groups.levels) > 1:
            variables = ", ".join(node.text for node in grouping.nodes)
            is_estimable = not (family == "multinomial" and self._has_small_strata)
            strata = [f"interaction({variables}, drop = TRUE)"] * is_estimable
        # A treatment that is constant within groups leaves a mixed model no residual variation.
        random = [
            f"(1 | {term.group})"
            for term in design.random
            if family != "multinomial"
            and pd.Series(self._values[0]).groupby(term.codes).nunique().max() > 1
        ]
        terms = " + ".join(["1", *strata, *self._candidates, *dict.fromkeys(random)])
        stage = self._update_design(f"{target} ~ {terms}")
        family = family.removeprefix("quasi") if random else family
        robust = True if obs.robust and obs.robust.is_explicit else None
        constraints = self._restrict_constraints(strata)
        absorbable = constraints.keep * (constraints.max_correlation is None)
        loss = build_selection_loss(
            resolve_likelihood(family, stage, robust=robust), stage, absorbable
        )
        blocks = loss.solver.build_blocks(stage)
        space = build_space(stage, blocks, constraints)
        selector = Selector(blocks.values, loss, space, self._list_criteria(loss))
        if loss.traits.is_wald:
            _ = selector.problem  # raises CmcError if the full model has no Wald statistics
        return selector

    def _restrict_constraints(self, strata: list[str]) -> Constraints:
        """Return the user's constraints on `_candidates`, with limits reduced by the treatment."""
        space, original = self.response.space, self.constraints
        forced = [unit for unit in space.find_forced_units() if space.names[unit]]
        excluded = [unit for unit in forced if not self._is_candidate(space.names[unit])]
        reserved = {self._find_label(space.names[unit]) for unit in excluded}

        def restrict(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(filter(self._is_candidate, names))

        result = copy.copy(original)
        result.keep = (*strata, *restrict(space.names[unit] for unit in forced))
        result.groups = tuple(map(restrict, original.groups))
        result.exclusive = tuple(map(restrict, original.exclusive))
        if not isinstance(original.ordered, bool):
            result.ordered = tuple(map(restrict, original.ordered))
        result.requires = tuple(
            (name, restrict(names)) for name, names in original.requires if self._is_candidate(name)
        )
        result.at_most = tuple(
            (count - len(reserved.intersection(map(self._find_label, names))), restrict(names))
            for count, names in original.at_most
        )
        if original.max_size is not None:
            result.max_size = original.max_size - sum(
                self.response.sizes.widths[u] for u in excluded
            )
            if strata and self.design.strata:
                result.max_size += len(self.design.strata.levels) - 1
        return result

    def _list_criteria(self, loss: SelectionLoss) -> tuple[Criterion, ...]:
        """Return `primary`, or its nearest counterpart that `loss` supports, and its guards."""
        primary = self.primary
        try:
            primary.validate_loss(loss)
        except CmcError:
            primary = replace(primary, region="lr") if isinstance(primary, CMC) else AIC()
        if primary == GUARD_CRITERIA[0]:
            return (primary,)
        return tuple(dict.fromkeys([primary, *GUARD_CRITERIA]))
