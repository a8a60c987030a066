"""The summaries of optimism-corrected scores, and of scores on new data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cmcformula.report.document import Block, Paragraph, Summary, Table
from cmcformula.report.formatting.numbers import format_fixed, format_numbers
from cmcformula.report.summaries.resampling_summary import build_warning_notes
from cmcformula.report.summaries.selection_summary import format_count

_SCORE_LABELS = {
    "c_index": "C index",
    "slope": "Calibration slope",
    "brier": "Brier score",
    "r_squared": "R-squared",
    "observed": "Observed mean",
    "predicted": "Predicted mean",
    "in_the_large": "Calibration in the large",
}
_SHORT_LABELS = {"c_index": "C index", "slope": "slope", "brier": "Brier", "r_squared": "R²"}
# Separated resamples give a warning if they move the corrected slope by more than this, and
# unscored cases if they are more than this fraction of all.
_MAX_SLOPE_CHANGE, _MAX_UNSCORED_FRACTION = 0.02, 0.01


class ValidationOverview(NamedTuple):
    """The attributes of a `Validation`, and the facts about its model that its text needs."""

    scores: pd.DataFrame
    resamples: pd.DataFrame
    flags: pd.DataFrame
    criterion: str
    times: Sequence[float]
    unit: str
    is_held_out: bool
    has_terms: bool
    shrinkage: float
    case_count: int


def _format_score_label(name: str, times: Sequence[float]) -> str:
    """Label a score whose name may have a time as its suffix."""
    base, _, time = (name, "", "") if name in _SCORE_LABELS else name.rpartition("_")
    if not times or base in ("c_index", "slope"):
        return _SCORE_LABELS[base]
    return f"{_SCORE_LABELS[base].replace('mean', 'risk')} at time {time or f'{times[0]:g}'}"


def format_scores(scores: pd.Series) -> str:
    """Format the main scores on one line, for the title of a plot."""
    values = scores.dropna()
    return ", ".join(
        f"{text} {values[key]:.3f}" for key, text in _SHORT_LABELS.items() if key in values
    )


def _describe_separation(view: ValidationOverview) -> tuple[str, bool]:
    """Describe the effect of separated resamples on the slope, and return whether it is large."""
    is_separated, (apparent, _, corrected) = view.flags["separated"], view.scores.loc["slope"]
    other = apparent - view.resamples["slope"][~is_separated].mean()
    if not is_separated.any() or np.isnan(other):
        return "", False
    text = (
        f"The {format_count(int(is_separated.sum()), 'resample')} with separation "
        "count in every score. An infinite coefficient pulls the calibration slope toward 0: "
        f"without them the corrected slope would be {other:.3f}, not {corrected:.3f}."
    )
    return text, abs(other - corrected) > _MAX_SLOPE_CHANGE


def _describe_unscored(view: ValidationOverview) -> tuple[str, bool]:
    """Describe the cases that could not be predicted, and return whether they are many."""
    unscored = view.flags["unscored"][~view.flags["no_model"]]
    fraction = unscored.mean() / view.case_count
    text = (
        f"In {np.count_nonzero(unscored):,} of {len(view.flags):,} resamples the model could not "
        "predict observations with a level that was not drawn, and they were not scored "
        f"({fraction:.2%} of all, on average). The optimism omits the error in such rare levels."
    )
    return text * bool(fraction), fraction > _MAX_UNSCORED_FRACTION


def _describe_missing_models(view: ValidationOverview) -> tuple[str, bool]:
    count = int((view.flags["no_model"] & ~view.flags["failed"]).sum())
    text = (
        f"In {count:,} of {len(view.flags):,} resamples {view.criterion} selected no model, or a "
        "saturated one. They are not counted, so the optimism may be understated; cross_validate "
        "suits data with this many columns."
    )
    return text * bool(count), bool(count)


_CAVEATS = (_describe_missing_models, _describe_separation, _describe_unscored)


def list_bias_warnings(view: ValidationOverview) -> list[str]:
    """Describe the flagged resamples that may have changed the scores materially."""
    return [text for text, is_large in (describe(view) for describe in _CAVEATS) if is_large]


def _list_notes(view: ValidationOverview) -> Iterator[str]:
    yield from (describe(view)[0] for describe in _CAVEATS)
    if not view.has_terms:
        yield "The selected model has no terms, so it has no slope, and its C index no optimism."
    elif count := view.flags["no_terms"].sum():
        yield (
            f"In {count:,} of {len(view.flags):,} resamples the selected model had no terms. They "
            "count in every score but the slope, which they do not have."
        )
    if view.has_terms and not np.isnan(view.shrinkage):
        yield f".shrunken_model has the slopes multiplied by {view.shrinkage:.3f}."


def summarize_validation(view: ValidationOverview) -> Summary:
    draws = f"{len(view.flags):,} bootstrap resamples of the {view.unit}"
    headline = f"The selection by {view.criterion} was repeated on {draws}."
    if view.is_held_out:
        headline = f"The model selected by {view.criterion} was refitted to {draws} held out."
    columns = [*(view.scores[name] for name in view.scores), view.resamples.sem()]
    cells = [format_fixed(column, 4) for column in columns]
    labels = [_format_score_label(name, view.times) for name in view.scores.index]
    rows = list(zip(labels, *cells, map("{:,}".format, view.resamples.count()), strict=True))
    header = ["Score", "Apparent", "Optimism", "Corrected", "Monte Carlo error", "Resamples"]
    table = Table(header, rows, "lrrrrr", "Scores corrected for optimism")
    notes = build_warning_notes(view.flags.assign(saturated=False))
    return Summary(
        [Paragraph(headline), table, *notes, *map(Paragraph, filter(None, _list_notes(view)))]
    )


def format_validation_methods(view: ValidationOverview) -> str:
    procedure = (
        "refitting the chosen model" if view.is_held_out else "repeating the whole selection"
    )
    results = []
    for name, (apparent, _, corrected) in view.scores.dropna().iterrows():
        label = _format_score_label(str(name), view.times).replace("Calib", "calib")
        results.append(f"{label}, {corrected:.3f} (apparent {apparent:.3f})")
    missing = int(view.flags["no_model"].sum())
    separated = int(view.flags["separated"].sum())
    sentences = [
        f"We corrected the model's performance for optimism with {len(view.flags):,} bootstrap "
        f"resamples of the {'held-out ' * view.is_held_out}{view.unit}, {procedure} in each.",
        "Brier scores were for absolute risk, with inverse probability of censoring weights from "
        "the Kaplan-Meier estimate." * bool(view.times),
        f"We omitted {format_count(missing, 'resample')} without a model." * bool(missing),
        f"We included {format_count(separated, 'resample')} with separation." * bool(separated),
        f"The corrected scores were: {'; '.join(results)}." * bool(results),
    ]
    return " ".join(filter(None, sentences))


def summarize_data_scores(
    scores: pd.Series,
    calibration: pd.DataFrame | None,
    times: Sequence[float],
    row_count: int,
    dropped_count: int,
    weights_label: str | None,
) -> Summary:
    headline = f"The model was scored on {format_count(row_count, 'new row')}"
    headline += f", weighted by {weights_label}" if weights_label else ""
    if dropped_count:
        headline += f", after dropping {dropped_count:,} with a missing value or no prediction"
    cells = [format_numbers([value], 4)[0] for value in scores]
    rows = list(zip((_format_score_label(k, times) for k in scores.index), cells, strict=True))
    note = "A slope under 1 means that the predictions are too extreme."
    if any(name.startswith("in_the_large") for name in scores.index):
        note += " Calibration in the large is positive if they are too low."
    blocks: list[Block] = [
        Paragraph(f"{headline}."),
        Table(["Score", "Value"], rows, "lr", "", note),
    ]
    return Summary(
        blocks if calibration is None else [*blocks, _build_calibration_block(calibration)]
    )


def _build_calibration_block(table: pd.DataFrame) -> Table:
    columns = {"Level": list(map(str, table["level"]))} if "level" in table else {}
    columns |= {"Time": list(map("{:g}".format, table["time"]))} if "time" in table else {}
    columns["n"] = list(map("{:,}".format, table["n"]))
    headers = {"Predicted": "predicted", "Observed": "observed", "2.5 %": "conf_low"}
    headers["97.5 %"] = "conf_high"
    values = table[list(headers.values())].to_numpy()
    largest = np.abs(values[np.isfinite(values)]).max(initial=0) or 1.0
    decimals = max(3 - int(np.floor(np.log10(largest))) - (largest < 1), 0)
    columns |= {header: format_fixed(table[name], decimals) for header, name in headers.items()}
    align = "".join("l" if name == "Level" else "r" for name in columns)
    note = "The limits treat the rows as independent."
    rows = list(zip(*columns.values(), strict=True))
    return Table(list(columns), rows, align, "Calibration, by predicted value", note)


def build_shrinkage_block(coefficients: pd.DataFrame, note: str) -> Block:
    """Build the table of `coefficients`, which has a row for each and a column for each version."""
    if coefficients.empty:
        return Paragraph("No coefficients")
    cells = [format_numbers(coefficients[name], 4) for name in coefficients]
    rows = list(zip(coefficients.index, *cells, strict=True))
    return Table(["", *coefficients], rows, "w" + "r" * len(cells), "Coefficients", note)
