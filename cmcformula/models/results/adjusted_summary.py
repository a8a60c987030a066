"""The text that reports adjusted inference: the summary's coefficients and a methods sentence."""

import math
from dataclasses import replace

import numpy as np

from cmcformula.models.results.adjusted import AdjustedInference
from cmcformula.report.document import Block, Paragraph
from cmcformula.report.formatting.numbers import format_coefficient_table
from cmcformula.report.summaries.fit_summary import append_note


def format_adjusted_model(adjusted: AdjustedInference, name: str) -> list[Block]:
    """Format the choice of the criterion `name`: its coefficients, the tests of its terms that
    have several, and the other blocks of its class."""
    model, layout = adjusted.model, adjusted.model.layout
    title = f"Coefficients of the {name} model"
    others = model.formatter.format_selected_model(title)[1:]
    if not layout.displayed_names:
        return [append_note(Paragraph("No Coefficients"), layout.omission_note), *others]
    table = adjusted.build_coefficient_table(displayed_only=True)[layout.is_displayed]
    # A limit near 0 must not add decimals to every number.
    magnitudes = np.abs(table[["estimate", "std_error"]].to_numpy())
    smallest = magnitudes[magnitudes > 0].min(initial=1)
    rounded = table.round(3 - math.floor(math.log10(smallest)))
    columns = {"Estimate": rounded["estimate"]}
    if not model.likelihood.coefficients([""], True):  # as in R, for a class with no intercept
        with np.errstate(over="ignore"):
            columns["exp(coef)"] = np.exp(table["estimate"])
    columns["Std. Error"] = rounded["std_error"]
    kinds = "ene" if len(columns) > 2 else "ee"
    if table["p_value"].notna().any():
        columns |= {"2.5 %": rounded["conf_low"], "97.5 %": rounded["conf_high"]}
        columns["p-value"] = table["p_value"]
        title, kinds = f"{title} (intervals and p-values account for the selection)", kinds + "eep"
    notes = [layout.omission_note]
    if aliased := int(table["estimate"].isna().sum()):
        notes.append(f"{aliased} not defined because of singularities.")
    if adjusted.ordinary_terms:
        notes.append(f"Those of {', '.join(adjusted.ordinary_terms)} are the ordinary ones.")
    block = format_coefficient_table(
        list(columns), layout.displayed_names, list(columns.values()), kinds, title=title
    )
    blocks = [append_note(block, "\n".join(filter(None, notes))), *_format_term_tests(adjusted)]
    return blocks + [Paragraph(adjusted.missing_note)] * bool(adjusted.missing_note) + others


def _format_term_tests(adjusted: AdjustedInference) -> list[Block]:
    layout = adjusted.model.layout
    indices = layout.term_indices[layout.is_displayed & layout.is_term_coefficient]
    is_joint = np.bincount(indices, minlength=len(layout.terms)) > 1
    if not is_joint.any() or (tests := adjusted.term_tests[is_joint].dropna()).empty:
        return []
    columns = [tests[name] for name in ("df", "statistic", "p_value")]
    title = "Tests of whole terms (p-values account for the selection)"
    table = format_coefficient_table(
        ["Df", "Wald", "p-value"], tests.index, columns, "ntp", title=title
    )
    return [replace(table, note="")]


def describe_inference(adjusted: AdjustedInference) -> str:
    """Describe the reported tests and intervals, for the methods paragraph."""
    if not adjusted.is_adjusted:
        return (
            "The reported coefficients, tests and intervals come from the observations set aside, "
            "so the selection does not distort them."
        )
    source = "The reported coefficients come from the observations that selected the model"
    if reason := adjusted.unavailable_reason:
        return f"{source}, and have no intervals that account for the selection: {reason}."
    terms = ", ".join(adjusted.ordinary_terms)
    return (
        f"{source}. Their intervals and p-values{f', except those of {terms},' * bool(terms)} "
        "account for the selection, by the hybrid of conditional and simultaneous inference "
        "(Andrews, Kitagawa and McCloskey), and are for the coefficients of the chosen model."
    )
