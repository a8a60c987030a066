"""Prediction and serialization for mixed models."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cmcformula.arguments import validate_flag
from cmcformula.errors import CmcError
from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.formula.design.redaction import MIN_ROW_COUNT
from cmcformula.json_values import (
    JsonObject,
    check_condition,
    read_matrix,
    validate_type,
    write_matrix,
)
from cmcformula.likelihoods.disclosure import (
    cross_codes,
    filter_groups,
    iterate_cells,
    suppress_complements,
)
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.glm.families.family import Family
from cmcformula.likelihoods.glm.prediction import GlmPrediction, read_family
from cmcformula.likelihoods.interfaces.prediction_model import (
    Extras,
    Prediction,
    PredictionModel,
    RedactedModel,
)
from cmcformula.likelihoods.rows import Mask

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted


def format_mixed_name(family: Family) -> str:
    return f"{'linear' if family.is_least_squares else family.name} mixed"


class MixedPrediction(GlmPrediction):
    has_standard_errors = False
    # Each model has different random effects, so the batched GLM average does not apply.
    average_predictions = PredictionModel.average_predictions

    def list_required_inputs(self, kind: str, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ("random",) * validate_flag("random", options.get("random", True))

    def predict(
        self, parameters: Parameters, rows: NewData, kind: str, se_fit: bool, random: bool = True
    ) -> Prediction:
        """Predict with the random effects, or with effects of zero if `random` is False."""
        offset = rows.offset
        if validate_flag("random", random):
            for term, effects in zip(rows.random, parameters.extras["effects"], strict=False):
                if se_fit and (term.codes >= 0).any():
                    raise CmcError(
                        "se_fit would omit the uncertainty of each group's random effect; pass "
                        "random=False for a typical group, and see ranef(std_error=True)"
                    )
                offset = offset + np.vecdot(term.values, np.asarray(effects)[term.codes])
        return super().predict(parameters, rows._replace(offset=offset), kind, se_fit)

    def to_dict(self, extras: Extras) -> JsonObject:
        tables = [write_matrix(table[:-1]) for table in extras["effects"]]
        return super().to_dict(extras) | {"random_effects": tables}

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        family, tables = read_family(stored), validate_type(stored["random_effects"], list)
        is_consistent = len(tables) == len(spec.random)
        check_condition(is_consistent, "the random effects do not match their terms")
        shapes = ((len(t.grouping.groups.levels), len(t.columns.names)) for t in spec.random)
        effects = [
            read_matrix([*table, [0] * width], level_count + 1, width)
            for table, (level_count, width) in zip(tables, shapes, strict=True)
        ]
        return cls(format_mixed_name(family), family), {"effects": effects}

    def redact(self, model: Fitted, saved: RedactedModel) -> RedactedModel:
        """Omit the names and effects of small groups."""
        masks = _select_random_groups(model.design, model.obs.weights > 0)
        random, effects, withheld = [], [], list(saved.withheld)
        for index, (term, is_saved) in enumerate(zip(saved.spec.random, masks, strict=True)):
            random.append(replace(term, grouping=filter_groups(term.grouping, is_saved)))
            effects.append(saved.extras["effects"][index][np.append(is_saved, True)])
            withheld += [f"random_effects:{index}"] * (not is_saved.all())
        spec = replace(saved.spec, random=tuple(random))
        return saved._replace(spec=spec, extras={"effects": effects}, withheld=withheld)


def _select_random_groups(design: Design, is_used: Mask) -> list[Mask]:
    """Return, for each random term, the groups whose names and effects may be saved."""
    terms, spec = design.random, design.spec
    masks: dict[str, Mask] = {}
    for term, effects in zip(terms, spec.random, strict=True):
        default = np.bincount(term.codes, is_used) >= MIN_ROW_COUNT
        is_saved = masks.setdefault(term.group, default)
        # A random slope is estimated from the rows where its column is nonzero, or has one level.
        for _, cells in iterate_cells(effects.columns, design.positions):
            crossed = cross_codes([term.codes, cells])
            is_small = np.bincount(crossed, is_used) < MIN_ROW_COUNT
            is_saved[term.codes[is_used & is_small[crossed]]] = False
        for column in term.values.T:
            counts = np.bincount(term.codes, is_used & (column != 0))
            is_saved &= (counts == 0) | (counts >= MIN_ROW_COUNT)
    parents = [cells for _, cells in iterate_cells(spec.fixed, design.positions)]
    for group, codes in {term.group: term.codes for term in terms}.items():
        others = [term.codes for term in terms if term.group != group]
        masks[group] = suppress_complements(masks[group], codes, is_used, [*others, *parents])
    return [masks[term.group] for term in terms]
