"""The summaries of bootstrap and cross-validation results."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from cmcformula.report.document import WIDTH, Block, Paragraph, Summary, Table
from cmcformula.report.formatting.numbers import format_fixed, format_numbers

SCORE_NAMES = {"auc": "AUC", "brier": "Brier", "rmse": "RMSE", "concordance": "Concordance"}
_MAX_CRITERIA, _MAX_TERMS, _MAX_MODELS = 5, 60, 5
_WARNING_TEXTS = {
    "lost_level": "a factor level was missing or the design otherwise lost rank; sizes there count "
    "only what could be estimated",
    "separated": "a chosen model separated the data, so that its estimates were infinite; its "
    "likelihood was taken at the limit",
    "saturated": "a chosen model fitted every distinct row, and that choice was not counted",
    "unproven": "the search reached its time limit or met a model that it could not fit, and the "
    "best models found were used",
    "failed": "the selection failed, and nothing was counted",
}


def build_warning_notes(flags: pd.DataFrame) -> list[Block]:
    name, counts = flags.index.name, flags.sum()
    notes = [
        f"In {counts[flag]} of {len(flags)} {name}s {text}."
        for flag, text in _WARNING_TEXTS.items()
        if counts.get(flag)
    ]
    return [*map(Paragraph, notes or [f"No {name} lost a level, separated or ran out of time."])]


def _format_percentages(fractions: pd.Series) -> list[str]:
    return format_fixed(100 * fractions, 1)


def summarize_bootstrap(
    terms: pd.DataFrame,
    models: pd.DataFrame,
    criteria: pd.DataFrame,
    selected: pd.DataFrame,
    flags: pd.DataFrame,
    subsample: float | None,
    unit: str,
) -> Summary:
    """Build the summary of a `Bootstrap` from its attributes."""
    kind = "bootstrap resamples" if subsample is None else f"subsamples of {100 * subsample:g}%"
    headline = f"The selection was repeated on {len(flags):,} {kind} of the {unit}."
    blocks: list[Block] = [Paragraph(headline)]
    answered = np.flatnonzero(criteria["answered"])
    if len(answered):
        blocks.append(_build_term_table(terms.iloc[:, answered], selected.iloc[:, answered]))
        blocks.append(_build_model_table(models, criteria.index[answered[0]]))
    columns = {
        "Criterion": criteria.index,
        "Answered": map(str, criteria["answered"]),
        "Mean size": format_fixed(criteria["mean_size"], 1),
        "Distinct models": map(str, criteria["n_models"]),
        "Same model as on the data (%)": _format_percentages(criteria["same_model"]),
    }
    rows = list(zip(*columns.values(), strict=True))
    overview = Table(list(columns), rows, "lrrrr", "Stability of each criterion")
    return Summary([*blocks, overview, *build_warning_notes(flags)])


def format_polynomial_note(labels: Iterable[str]) -> str:
    """Return a note that poly() terms count at any degree, or "" if `labels` has none."""
    return " A poly term counts at any degree." * any(name.startswith("poly(") for name in labels)


def _build_term_table(terms: pd.DataFrame, selected: pd.DataFrame) -> Table:
    order = np.argsort(-terms.iloc[:, 0].to_numpy(), kind="stable")[:_MAX_TERMS]
    header, columns = ["Term"], [list(terms.index[order])]
    for i, label in enumerate(terms.columns[:_MAX_CRITERIA]):
        if i and sum(max(len(name), 7) + 2 for name in (*header[1:], label)) > WIDTH - 24:
            break
        percentages = _format_percentages(terms.iloc[order, i])
        marked = zip(percentages, selected.iloc[order, i], strict=True)
        header.append(label)
        columns.append([f"{'* ' * flag}{percent:>5}" for percent, flag in marked])
    note = "* chosen on the data themselves." + format_polynomial_note(columns[0])
    if len(columns) <= terms.shape[1] or len(order) < len(terms):
        note += " Not all criteria and terms are shown; .terms has them all."
    rows, align = list(zip(*columns, strict=True)), "w" + "r" * (len(columns) - 1)
    return Table(header, rows, align, "How often each term was chosen (%)", note)


def _build_model_table(models: pd.DataFrame, criterion: str) -> Table:
    rows = models[models["criterion"] == criterion].reset_index()
    shown = rows[(rows.index < _MAX_MODELS) | rows["selected"]]
    percentages = _format_percentages(shown["share"])
    records = zip(shown.index, percentages, shown["terms"], shown["selected"], strict=True)
    body = [[str(i + 1), p, " + ".join(terms) or "1", "*" * flag] for i, p, terms, flag in records]
    title = f"Models chosen most often by {criterion}"
    emphasis = np.flatnonzero(shown["selected"]).tolist()
    return Table(["Rank", "%", "Model", ""], body, "rrwl", title, emphasis=emphasis)


def find_best_sizes(scores: pd.DataFrame) -> tuple[int, int]:
    """Return the size of lowest deviance, and the smallest within one paired standard error."""
    best = scores["deviance"].idxmin()
    is_close = (scores["difference"] <= scores["difference_se"]) | (scores.index == best)
    return int(best), int(scores.index[is_close][0])


def summarize_cross_validation(scores: pd.DataFrame, flags: pd.DataFrame, n: int) -> Summary:
    """Build the summary of a `CrossValidation` of `n` observations from its attributes."""
    by_size = scores.index.name == "size"
    ranked = scores if by_size else scores.sort_values("deviance", kind="stable")
    columns = ("deviance", "std_error", "difference", "difference_se")
    finite = ranked["deviance"][np.isfinite(ranked["deviance"]) & (ranked["deviance"] > 0)]
    decimals = max(0, 3 - int(np.floor(np.log10(finite.min())))) if len(finite) else 4
    is_fixed = decimals < 8 and not (finite > 1e8).any()
    cells = [
        format_fixed(ranked[name], decimals) if is_fixed else format_numbers(ranked[name], 4)
        for name in columns
    ]
    legend = [
        "NA deviance: no answer in some fold." * bool(ranked["deviance"].isna().any()),
        "Inf: a predicted mean was impossible, which a log or logit link would prevent."
        * bool(np.isinf(ranked["deviance"]).any()),
    ]
    shown = [name for name in SCORE_NAMES if name in ranked]
    cells += [format_numbers(ranked[name], 4) for name in shown]
    header = [
        "Size" if by_size else "Criterion",
        "Mean size",
        "Deviance",
        "Std. Error",
        "Above best",
        "Std. Error",
    ]
    header += [SCORE_NAMES[name] for name in shown]
    labels = map(str, ranked.index)
    rows = list(zip(labels, format_fixed(ranked["mean_size"], 1), *cells, strict=True))
    title, note = "Out-of-sample deviance per observation", " ".join(filter(None, legend))
    table = Table(header, rows, "l" + "r" * (1 + len(cells)), title, note)
    headline = (
        f"{len(flags)}-fold cross-validation on {n:,} observations, with the selection redone "
        "inside every fold."
    )
    notes = build_warning_notes(flags)
    if by_size and np.isfinite(scores["deviance"]).any():
        best, smallest = find_best_sizes(scores)
        text = f"Size {best} has the lowest deviance. The smallest size within one standard error"
        notes.insert(0, Paragraph(f"{text} of the difference from it is {smallest}."))
    if unscored := flags["unscored"].sum():
        count = f"{unscored:,} of the {n:,} observations"
        text = f"{count} could not be predicted from the other folds, and counted for no criterion."
        notes.append(Paragraph(text))
    return Summary([Paragraph(headline), table, *notes])
