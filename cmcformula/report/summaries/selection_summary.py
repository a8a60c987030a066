"""Builds a selection's full summary, and the brief summary that is its repr."""

import math
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby

from cmcformula.report.document import WIDTH, Block, Paragraph, Preformatted, Summary, Table
from cmcformula.report.formatting.numbers import format_fixed, format_number, format_numbers
from cmcformula.report.formatting.wording import Wording
from cmcformula.report.summaries.sample import Sample

_MAX_ROWS = 70
_MAX_DISPLAYED_TERMS = 60
_MAX_FORMULA_LENGTH = 2000
# (name, length in seconds, count at which the next unit is used)
_TIME_UNITS = ("second", 1, 60), ("minute", 60, 60), ("hour", 3600, 48), ("day", 86400, 365)
type Terms = tuple[str, ...]
# Maps sizes to a row of deviances and a row of log-likelihoods. Each size may require a fit.
type StatisticsLookup = Callable[[Sequence[int]], Iterable[Collection[float]]]


@dataclass(frozen=True)
class SizeRow:
    """One size of the ML set. `terms` is None if no model of the size was found in time."""

    size: int
    terms: Terms | None
    lr: float
    aic: float
    bic: float
    proven: bool
    lr_bound: float


@dataclass(frozen=True)
class OptimalityGap:
    """Bounds on an unproven choice's `size` and `value`, and the estimated proof time (seconds)."""

    size: int | None
    value: float
    seconds: float


@dataclass(frozen=True, eq=False)
class ChoiceRow:
    """One criterion's choice, or the reason that it has none. Only CMC has a `region`."""

    label: str
    size: int | None
    terms: Terms | None
    value: float
    proven: bool
    reason: str
    region: str = ""
    alpha: float = math.nan
    cutoff: float = math.nan
    gamma: float | None = None
    denominator: float | None = None  # denominator degrees of freedom, for an F cutoff
    multiplier: float = 1.0  # the ratio of the cutoff to the distribution's quantile
    gap: OptimalityGap | None = None

    @property
    def name(self) -> str:
        """The criterion label, without CMC's parameters."""
        return "CMC" if self.region else self.label

    @property
    def is_undefined(self) -> bool:
        return bool(self.region) and math.isnan(self.cutoff)


@dataclass(frozen=True)
class SelectionOverview:
    """The data for a selection's summaries. `primary` is the choice that is highlighted."""

    call: str
    sample: Sample
    df: int
    full_size: int
    terms: Terms
    degrees: dict[str, tuple[str, int]]
    model_count_text: str
    wording: Wording
    constraints: str
    sizes: Sequence[SizeRow]
    choices: Sequence[ChoiceRow]
    primary: ChoiceRow
    timed_out: bool
    stopped_early: bool
    remaining_time: float  # estimated time in seconds to prove every size; NaN if unknown

    @property
    def unproven_cause(self) -> str:
        if self.timed_out:
            return "The search could not finish within its time limit"
        return "Some models could not be fitted reliably"


def compare_terms(old: Sequence[str], new: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the terms that `new` adds to `old`, and those that it drops, in their order."""
    common = set(old) & set(new)
    return [t for t in new if t not in common], [t for t in old if t not in common]


def format_count(number: float, noun: str) -> str:
    """Format `number` with `noun`, pluralised, in scientific notation from 10**15."""
    digits = f"{number:,}" if number < 10**15 else f"{Decimal(number):.2e}"
    return f"{digits} {noun}{'s' * (number != 1)}"


def format_model(terms: Terms | None) -> str:
    """Format `terms` as the right side of a formula, truncated above _MAX_DISPLAYED_TERMS."""
    if terms is None:
        return "none"
    if len(terms) > _MAX_DISPLAYED_TERMS:
        return " + ".join([*terms[:20], f"... ({len(terms):,} terms)"])
    return " + ".join(terms) or "(no terms)"


def format_unproven_sizes(rows: Sequence[SizeRow]) -> str:
    """Format the unproven sizes, as in "sizes 3, 5-12"; return "" if there are none."""
    groups = groupby(rows, lambda row: row.proven)
    runs = [[row.size for row in run] for proven, run in groups if not proven]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
    return text and f"size{'s' * (sum(map(len, runs)) > 1)} {text}"


def format_proof_status(view: SelectionOverview) -> str:
    """Describe the sizes and choices that are unproven; return "" if there are none."""
    choices = {row.label: row for row in (view.primary, *view.choices)}.values()
    unproven = [row.label for row in choices if not row.proven]
    sizes = format_unproven_sizes(view.sizes)
    if not sizes and not unproven:
        return ""
    parts = [
        view.unproven_cause + ("." if view.timed_out else ", so the search cannot rule them out.")
    ]
    if view.timed_out and view.stopped_early:
        parts.append("It ended early, as what is left is far out of reach.")
    if sizes:
        parts.append(f"The best model found is not proven best at {sizes}.")
    if not unproven:
        parts.append("Every selection is proven all the same.")
    elif any(row.proven and row.size is not None for row in choices):
        parts.append(f"These selections are not proven: {', '.join(unproven)}.")
    else:
        parts.append("No selection is proven.")
    if not math.isnan(view.remaining_time):
        parts.append(f"Proving every size may take {_format_duration(view.remaining_time)}.")
    return " ".join(parts + ["Call resume(time_limit) to continue."] * view.timed_out)


def _format_duration(seconds: float) -> str:
    """Format `seconds` to one significant digit, in a suitable unit."""
    for unit, length, limit in _TIME_UNITS:
        if seconds < length * limit:
            return f"about {format_count(max(int(float(f'{seconds / length:.0e}')), 1), unit)}"
    return "years"


def build_brief_summary(view: SelectionOverview, dropped_note: str | None) -> Summary:
    """Summarise the problem and the choices, grouping the criteria that choose the same model."""
    lines = [
        f"Size {size}{'' if proven else ' (not proven)'}, chosen by "
        f"{', '.join(row.label for row in rows)}:\n  {format_model(rows[0].terms)}"
        for (size, proven), rows in _group_choices(view).items()
    ]
    status = format_proof_status(view) or "Every size is proven."
    blocks: list[Block] = [Preformatted(view.call), *_build_headline(view, status)]
    blocks += [Paragraph(dropped_note)] if dropped_note else []
    blocks += _describe_undefined_choices([view.primary])
    blocks += [Preformatted("\n".join(lines))] * bool(lines)
    has_model = view.primary.size is not None
    fit = f".model for {view.primary.name}'s fit" if has_model else ".select(name) for a fit"
    return Summary([*blocks, Paragraph(f"See .summary() for the tables and {fit}.")])


def _group_choices(view: SelectionOverview) -> dict[tuple[int, bool], list[ChoiceRow]]:
    """Group the choices by size and proof status. The primary criterion's group is first."""
    groups: dict[tuple[int, bool], list[ChoiceRow]] = {}
    for row in dict.fromkeys([view.primary, *view.choices]):
        if row.size is not None:
            groups.setdefault((row.size, row.proven), []).append(row)
    return groups


def build_summary_blocks(
    view: SelectionOverview, lookup: StatisticsLookup, formula: str, estimates: Iterable[Block]
) -> Iterator[Block]:
    """Yield the full summary: the chosen `formula` and its `estimates`, then the alternatives."""
    primary, rows = view.primary, list(dict.fromkeys([*view.choices, view.primary]))
    yield Preformatted(view.call, "Call")
    yield from _build_headline(view, format_proof_status(view) or "Every row below is proven best.")
    if primary.size is None:
        yield from _describe_undefined_choices([r for r in rows if r.reason == primary.reason])
    else:
        status = f"size {primary.size:,}" + ", not proven best" * (not primary.proven)
        text = textwrap.shorten(formula, _MAX_FORMULA_LENGTH, placeholder=" ...")
        yield Preformatted(text, f"{primary.label} chooses ({status})")
    yield from estimates
    if groups := _group_choices(view):
        yield _build_choices_table(view, groups)
    yield from _describe_undefined_choices([r for r in rows if r.reason != primary.reason])
    if view.constraints:
        yield Paragraph(f"Constraints: {view.constraints}.")
    yield _build_ml_table(view, lookup)
    if any(row.gap for row in rows):
        yield _build_gap_table(view, rows)


def _build_headline(view: SelectionOverview, status: str) -> list[Block]:
    terms = f"{format_count(len(view.terms), 'term')} ({view.full_size:,} df)"
    problem = f"{view.sample.format_size()}, {terms}, {view.model_count_text}."
    line = f"{problem} {status}"
    return [Paragraph(line)] if len(line) <= WIDTH else [Paragraph(problem), Paragraph(status)]


def _describe_undefined_choices(rows: Sequence[ChoiceRow]) -> Iterator[Block]:
    for reason in dict.fromkeys(row.reason for row in rows if row.size is None):
        group = [row for row in rows if row.size is None and row.reason == reason]
        labels = ", ".join(row.label for row in group)
        subject = "CMC is undefined" if group[0].is_undefined else f"No answer from {labels}"
        yield Paragraph(f"{subject}: {reason}.")


def _format_column(values: Collection[float], digits: int, max_decimals: int) -> list[str]:
    """Format `values` with common decimals, enough for the smallest non-negligible value."""
    magnitudes = [abs(value) for value in values if math.isfinite(value) and value]
    largest = max(magnitudes, default=1.0)
    if not 1e-4 <= largest < 1e12:
        return format_numbers([value * (abs(value) > 1e-12 * largest) for value in values], digits)
    smallest = max(min(magnitudes, default=1.0), largest * 1e-4)
    decimals = digits - 1 - math.floor(math.log10(smallest))
    return format_fixed(values, max(0, min(decimals, max_decimals)))


def _build_ml_table(view: SelectionOverview, lookup: StatisticsLookup) -> Table:
    rows = _select_displayed_rows(view)
    q, lr = view.wording.criterion_prefix, view.wording.statistic_heading
    deviances, _ = lookup([row.size for row in rows])
    numbers = {"Deviance": _format_column(deviances, 5, 8)}
    if any(0 < row.lr < math.inf for row in view.sizes) or view.primary.size is not None:
        numbers[lr] = format_fixed([row.lr for row in rows], 3)
        if not all(row.proven for row in rows):
            bounds = format_fixed([row.lr_bound for row in rows], 3)
            numbers[f"{lr} bound"] = [b * (not r.proven) for b, r in zip(bounds, rows, strict=True)]
    for name, values in (("AIC", [r.aic for r in rows]), ("BIC", [r.bic for r in rows])):
        if any(map(math.isfinite, values)):
            numbers[q + name] = format_fixed(values, 2)
    markers = [_format_markers(row.size == view.primary.size, row.proven) for row in rows]

    width = sum(max(map(len, [name, *cells])) + 2 for name, cells in numbers.items())
    width += len("Size  ") + max(map(len, markers))
    if width + sum(len(term) + 2 for term in view.terms) <= WIDTH:
        model_header, align = list(view.terms), "c" * len(view.terms)
        models = [_format_inclusion_cells(view, row.terms or ()) for row in rows]
    else:
        model_header, align = ["Change from the row above"], "w"
        models = [[change] for change in _format_term_changes(rows)]
    cells_by_row = zip(rows, models, *numbers.values(), markers, strict=True)
    body = [[str(row.size), *model, *cells] for row, model, *cells in cells_by_row]
    legend = [
        f"< the {view.primary.name} choice." * (view.primary.size is not None),
        "? not proven best." * (not all(row.proven for row in rows)),
        "A number is a polynomial's degree." * (align != "w" and bool(view.degrees)),
        f"{len(rows)} of {len(view.sizes):,} sizes are shown; .ml_set has them all."
        * (len(rows) < len(view.sizes)),
    ]
    header, align = ["Size", *model_header, *numbers, ""], f"r{align}{'r' * len(numbers)}l"
    note = " ".join(filter(None, legend))
    emphasis = [i for i, row in enumerate(rows) if row.size == view.primary.size]
    return Table(header, body, align, view.wording.best_models, note, emphasis=emphasis)


def _select_displayed_rows(view: SelectionOverview) -> Sequence[SizeRow]:
    if len(view.sizes) <= _MAX_ROWS:
        return view.sizes
    chosen = {row.size for row in (view.primary, *view.choices) if row.size is not None}
    displayed = {size + step for size in chosen for step in (-1, 0, 1)}
    last = len(view.sizes) - 1
    return [row for i, row in enumerate(view.sizes) if i < 20 or i == last or row.size in displayed]


def _format_markers(chosen: bool, proven: bool) -> str:
    return "<" * chosen + "?" * (not proven)


def _format_inclusion_cells(view: SelectionOverview, terms: Terms) -> list[str]:
    cells = dict.fromkeys(view.terms, "")
    for label in terms:
        term, degree = view.degrees.get(label, (label, 0))
        cells[term] = str(degree or "*")
    return list(cells.values())


def _format_term_changes(rows: Sequence[SizeRow]) -> Iterator[str]:
    previous: Terms = ()
    for row in rows:
        if row.terms is None:
            yield "(none found)"
            continue
        added, dropped = compare_terms(previous, row.terms)
        steps = [f"+{term}" for term in added] + [f"-{term}" for term in dropped]
        if len(steps) > _MAX_DISPLAYED_TERMS:
            steps = [*steps[:10], f"... ({len(added):,} in, {len(dropped):,} out)"]
        yield " ".join(steps) or "(no terms)"
        previous = row.terms


def _build_choices_table(
    view: SelectionOverview, groups: dict[tuple[int, bool], list[ChoiceRow]]
) -> Table:
    """List each chosen model once, above the criteria that choose it."""
    lr, body = {row.size: row.lr for row in view.sizes}, []
    for (size, proven), rows in groups.items():
        markers = _format_markers(rows[0] is view.primary, proven)
        body.append([str(size), *format_fixed([lr[size]], 3), format_model(rows[0].terms), markers])
        body.append(["", "", f"  by {', '.join(map(_format_chooser, rows))}", ""])
    header = ["Size", view.wording.statistic_heading, "Model", ""]
    note, emphasis = "\n".join(_describe_cutoffs(view)), [0] * (view.primary.size is not None)
    return Table(header, body, "rrwl", "What each criterion chooses", note, emphasis=emphasis)


def _format_chooser(row: ChoiceRow) -> str:
    """Format the criterion's label, with its value if that is interpretable on its own."""
    has_value = row.label in ("AdjR2", "Cp")
    return f"{row.label} ({_format_criterion_value(row, row.value)})" if has_value else row.label


def _describe_cutoffs(view: SelectionOverview) -> Iterator[str]:
    """Yield a line with the cutoffs of each of CMC's regions."""
    choices = dict.fromkeys([*view.choices, view.primary])
    defined = sorted(
        (r for r in choices if r.region and not r.is_undefined), key=lambda r: r.cutoff
    )
    for region in dict.fromkeys(row.region for row in defined):
        rows = [row for row in defined if row.region == region]
        name = {"wald": "Wald distance", "f": "df * F"}.get(region, view.wording.statistic_heading)
        distribution = f"chi-squared on {view.df} df"
        if rows[0].denominator is not None:
            distribution = f"F on {view.df} and {rows[0].denominator} df"
        if (multiplier := max(row.multiplier for row in rows)) != 1:
            distribution += f", times {multiplier:.2f}"
        cutoffs = (
            f"{row.cutoff:.3f} at {'alpha ' * (row is rows[0])}{format_number(row.alpha, 3)}"
            + ("" if row.gamma is None else f" (gamma={row.gamma:.4g})")
            for row in rows
        )
        yield f"CMC's cutoff for {name} ({distribution}) is {', '.join(cutoffs)}."


def _format_criterion_value(row: ChoiceRow, value: float) -> str:
    return format_fixed([value], 4 if row.label == "AdjR2" else 2)[0]


def _build_gap_table(view: SelectionOverview, rows: Sequence[ChoiceRow]) -> Table:
    def format_choice(row: ChoiceRow, size: int | None, value: float) -> str:
        if size is None or not row.region:
            return "none" if size is None else _format_criterion_value(row, value)
        name = view.wording.statistic_heading if row.region == "lr" else "statistic"
        return f"size {size}" + f", {name} {value:.3f}" * math.isfinite(value)

    body = []
    for row in rows:
        if gap := row.gap:
            found, bound = (format_choice(row, each.size, each.value) for each in (row, gap))
            duration = "" if math.isnan(gap.seconds) else _format_duration(gap.seconds)
            body.append([row.label, found, bound, duration])
    header = ["Criterion", "Found", "At best", "A proof may take"]
    return Table(header, body, "lrrl", title="How far the unproven selections could be off")
