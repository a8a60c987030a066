"""Builds the reference grid of `Fit.emmeans`, and chooses its scale, df and notes."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.arguments import validate_fraction, validate_option
from cmcformula.errors import CmcError
from cmcformula.formula.design.reference_grid import DataColumn
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.glm.families.links import LINKS
from cmcformula.likelihoods.interfaces.inference import SupportsContrastDf
from cmcformula.likelihoods.interfaces.outcomes import MeanOutcome, Outcome
from cmcformula.models.postestimation.grid_encoder import Grid, GridEncoder
from cmcformula.models.postestimation.marginal_means import averaging, tables
from cmcformula.models.postestimation.marginal_means.tables import LinkScale, MarginalMeans
from cmcformula.numerics.linalg import Floats
from cmcformula.report.plots.effects import format_held_values

# The values of type=, including predict's names, and whether each is the response scale.
_TYPES = dict.fromkeys(("link", "lp", "latent"), False)
_TYPES |= dict.fromkeys(("response", "risk", "probs", "prob"), True)
_RESPONSE_TRANSFORMS = {
    "log": LinkScale(LINKS["log"]),
    "log2": LinkScale(LINKS["log"], multiplier=np.log(2)),
    "log10": LinkScale(LINKS["log"], multiplier=np.log(10)),
    "sqrt": LinkScale(LINKS["sqrt"], (0, np.inf)),
}


def compute_marginal_means(
    model: Fitted,
    specs: Any,
    by: Any,
    at: Any,
    type: str | None,
    level: float,
    notes: Sequence[str],
) -> MarginalMeans:
    """Implement `Fit.emmeans`. `notes` are appended to those of the printout."""
    level, outcome = validate_fraction("level", level), model.likelihood.make_fold_scorer().outcome
    is_multinomial = any(c.y_level for c in model.layout.coefficients)
    is_response = is_multinomial if type is None else _TYPES[validate_option("type", type, _TYPES)]
    has_categories = bool(outcome.levels) and (is_response or is_multinomial)
    categories = [model.design.response_label] * has_categories
    encoder = GridEncoder(model, at, detaches_exposures=False)
    compared, groups = _parse_specs(model, encoder, specs, by, categories)
    weights = _get_population_weights(model)
    grid = {name: _choose_values(column, weights) for name, column in encoder.columns.items()}
    grid |= encoder.chosen_values

    names = [*compared, *groups]  # from the fastest to the slowest
    axes = [name for name in reversed(names) if name not in categories]
    is_probability = has_categories and is_response
    average = (
        averaging.average_probabilities if is_probability else averaging.average_linear_predictor
    )
    means = average(model, outcome, encoder, grid, axes)
    values = {name: pd.Index(outcome.levels) for name in categories}
    values |= {name: encoder.columns[name].decode_values(grid[name]) for name in axes}
    indices = np.arange(len(means.values)).reshape([len(each) for each in values.values()])
    order = indices.transpose([list(values).index(name) for name in reversed(names)]).ravel()
    codes = dict(zip(values, np.unravel_index(order, indices.shape or 1), strict=False))
    labels = pd.DataFrame({name: values[name][codes[name]] for name in names}, range(len(order)))
    means = averaging.GridMeans(*(each[order] for each in means))

    inference, gradients = model.inference, means.gradients
    df: Any = np.inf if inference.test_df is None else inference.test_df
    pair_df = df
    if isinstance(inference, SupportsContrastDf):
        df = inference.compute_contrast_df(gradients)
        if tables.count_pairs(labels, compared) <= tables.MAX_PAIR_COUNT:
            first, second = map(np.ravel, tables.list_pairs(labels, compared))
            pair_df = inference.compute_contrast_df(gradients[first] - gradients[second])
    scale, scale_note = _choose_scale(model, outcome, is_response)
    root = gradients @ inference.compute_covariance_root()
    notes = (" ".join(_describe_grid(model, encoder, grid, axes)), *notes)
    return tables.build_mean_table(
        tables.MeanEstimates(
            labels, compared, means, root, df, pair_df, scale, level, scale_note, notes
        )
    )


def _parse_specs(
    model: Fitted, encoder: GridEncoder, specs: Any, by: Any, categories: list[str]
) -> tuple[list[str], list[str]]:
    """Return the compared and the grouping columns. `categories` group unless they are named."""

    def resolve_names(value: Any, argument: str) -> Iterator[str]:
        for name in value if pd.api.types.is_list_like(value) else [value] * (value is not None):
            if not isinstance(name, str):
                raise CmcError(f"{argument} must be a column name or a list of them, not {name!r}")
            yield from resolve_text(name, argument)

    def resolve_text(text: str, argument: str) -> Sequence[str]:
        for name in (text, text := text.strip().removeprefix("~").strip(), text.strip("`")):
            if name in (*encoder.columns, *categories):
                return [name]
        with suppress(CmcError):
            return encoder.term_columns[model.design.find_term(text)]
        if len(parts := re.split(r"[:*+](?![^(]*\))", text)) > 1:
            return list(resolve_names(parts, argument))
        return [] if text == "1" else [encoder.validate_name(text, argument)]

    groups = list(resolve_names(by, "by"))
    if isinstance(specs, str) and "|" in specs and specs not in encoder.columns:
        specs, _, condition = specs.partition("|")
        groups = [*resolve_names(condition, "specs"), *groups]
    compared = [name for name in dict.fromkeys(resolve_names(specs, "specs")) if name not in groups]
    return compared, [
        name for name in dict.fromkeys([*groups, *categories]) if name not in compared
    ]


def _get_population_weights(model: Fitted) -> Floats:
    """Return the survey or frequency weight of each row in use; 1 for any other type of weight."""
    design, is_used = model.design, model.obs.weights > 0
    weights = design.survey_weights
    if weights is None and design.weight_type != "variance":
        weights = model.likelihood.make_fold_scorer().frequency_weights
    return np.ones(is_used.sum()) if weights is None else weights[is_used]


def _choose_values(column: DataColumn, weights: Floats) -> Floats:
    """Return the levels of a factor or a two-valued column, or else the weighted mean."""
    if column.is_categorical or (column.n_values <= 2 and not column.is_offset):
        return column.distinct_values
    is_finite = np.isfinite(values := column.vector.values)
    weights = np.resize(weights, len(values))  # `values` stacks any imputations
    return np.array([np.average(values[is_finite], weights=weights[is_finite])])


def _choose_scale(
    model: Fitted, outcome: Outcome, is_response: bool
) -> tuple[LinkScale | None, str]:
    """Return the back-transformation, if there is one, and a sentence that names the scale."""
    design, response = model.design, model.design.spec.response
    label = outcome.format_label(design.response_label, design.event)
    if outcome.levels and not is_response:
        is_multinomial = any(c.y_level for c in model.layout.coefficients)
        return None, f"Scale: {'centred log probability' if is_multinomial else 'latent variable'}."
    scale = None
    if outcome.is_ratio:
        label = f"{model.likelihood.wording.ratio} to a row whose model matrix is 0"
        scale = LinkScale(LINKS["log"])
    elif isinstance(outcome, MeanOutcome) and outcome.link.name != "identity":
        scale = LinkScale(outcome.link, outcome.eta_range)
    elif isinstance(outcome, MeanOutcome):
        if is_response and response.kind == "call" and len(response.operands) == 1:
            scale = _RESPONSE_TRANSFORMS.get(response.value)
            label += f", back-transformed to {response.operands[0].text}" * bool(scale)
    elif is_response and not outcome.levels:
        raise CmcError(
            f"type='response' needs a link function, which the {model.likelihood.name} class does "
            "not declare; use type='link'"
        )
    label = label[0].lower() + label[1:]
    if scale and not is_response:
        return None, f"Scale: {scale.link.name} of the {label}; type='response' back-transforms it."
    return scale, f"Scale: {label}."


def _describe_grid(
    model: Fitted, encoder: GridEncoder, grid: Grid, axes: list[str]
) -> Iterator[str]:
    others = {name: values for name, values in grid.items() if name not in axes}
    if averaged := [name for name, values in others.items() if len(values) > 1]:
        yield f"Averaged with equal weights over the levels of {', '.join(averaged)}."
    interacting = (names for names in encoder.term_columns if not set(axes).isdisjoint(names))
    if modifiers := dict.fromkeys(n for names in interacting for n in names if n in others):
        yield f"The comparisons depend on {', '.join(modifiers)}, through an interaction; see by=."
    if held := {name: values[0] for name, values in others.items() if len(values) == 1}:
        yield f"Held at {format_held_values(encoder.decode_values(held))}."
    if model.design.random:
        yield "The random effects are zero."
