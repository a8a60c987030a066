"""The sections of the HTML page that `Selection.report` writes."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cmcformula.errors import CmcError
from cmcformula.files import write_atomically
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.models.postestimation.effects import compute_effects
from cmcformula.models.postestimation.model_checks import (
    build_assumption_table,
    format_assumption_table,
)
from cmcformula.models.results.average import Average
from cmcformula.models.results.methods import (
    describe_averaging,
    describe_categories,
    format_methods,
)
from cmcformula.models.results.snapshot import SelectionSnapshot
from cmcformula.models.results.validation import Validation
from cmcformula.models.tables.builder import TableBuilder
from cmcformula.models.tables.labels import TableLabels
from cmcformula.report.document import Block, Paragraph, Preformatted
from cmcformula.report.page import PageFigure, Section, render_page
from cmcformula.report.plots.effects import plot_effects
from cmcformula.resampling import Bootstrap, CrossValidation

_LEVEL = 0.95
_CAPTIONS = {
    "ml_set": "How well the best model of each size fits, and where each criterion stops.",
    "map": "The terms in the best model of each size.",
    "alpha": "The range of alpha over which CMC chooses each model. A long bar is a choice that "
    "hardly depends on alpha.",
    "criteria": "The penalized criteria. A flat bottom means that other sizes do nearly as well.",
}
_AVERAGE_CAPTIONS = {
    "models": "The terms of the best models. Each column is as wide as its model's weight.",
    "importance": "The summed weight of the models that have each term.",
    "coefficients": "The averaged coefficients, with unconditional intervals.",
}


def write_report(
    path: str | os.PathLike[str], title: str, sections: Iterable[Section], plots: bool
) -> Path:
    is_path = isinstance(path, str | os.PathLike)
    if not is_path or Path(path).suffix.lower() not in (".html", ".htm"):
        raise CmcError(
            f"path must be a file name that ends in .html, not {path!r}; for other formats use "
            "summary().to_markdown() or summary().to_latex()"
        )
    if not plots:
        sections = [Section(each.heading, each.blocks) for each in sections if each.blocks]
    file, page = Path(path).expanduser(), render_page(title, list(sections))
    write_atomically(file, page.encode(errors="backslashreplace"))
    return file


def build_sections(
    snapshot: SelectionSnapshot,
    bootstrap: Bootstrap | None,
    cross_validation: CrossValidation | None,
    validation: Validation | None,
    average: Average | None,
    plots: bool,
    table_options: Mapping[str, Any],
) -> Iterator[Section]:
    results = (bootstrap, Bootstrap), (cross_validation, CrossValidation)
    if not all(result is None or isinstance(result, expected) for result, expected in results):
        raise CmcError(
            "report requires Bootstrap and CrossValidation objects, as in "
            "bootstrap=sel.bootstrap(200, seed=1) and cross_validation=sel.cross_validate(10, "
            "seed=1)"
        )
    refits, overview, choice = snapshot.refits, snapshot.overview, snapshot.overview.primary
    is_valid = isinstance(average, Average) and average._origin == refits.design.formula
    if not (average is None or is_valid):
        raise CmcError("average must be an Average of this selection, as in sel.average('aicc')")
    model = None if choice.size is None else refits.get_model(choice.size)
    if model is None:
        advice = "To report another criterion's choice, name it with criterion=."
        yield Section("Result", [Paragraph(f"{choice.label} has no answer. {advice}")])
    else:
        checks = build_assumption_table(model)
        failures = checks.notes if checks["failed"].any() else ()
        yield _build_result_section(snapshot, failures, **table_options)
        if model.layout.term_labels and plots:
            labels = TableLabels(model.design, refits.design, table_options["labels"], None)
            yield _build_effects_section(model, labels, not refits.holdout)
    captions = dict(_CAPTIONS)
    if any(row.region == "lr" for row in (choice, *overview.choices)):
        captions["ml_set"] += " CMC takes the first model under its cutoff."
    else:
        del captions["alpha"]
    figures = [
        PageFigure(partial(snapshot.plot_selection, kind), caption)
        for kind, caption in captions.items()
        if not snapshot.get_unavailable_reason(kind)
    ]
    yield Section("Selection", snapshot.format_summary().blocks, figures)
    if average:
        kinds = _AVERAGE_CAPTIONS if average.importance.any() else {}
        figures = [_build_figure(average, text, kind=kind) for kind, text in kinds.items()]
        blocks = average.summary().blocks
        # Without treatment contrasts there is no table, and the summary's coefficients remain.
        with suppress(CmcError):
            options = {name: table_options[name] for name in ("scale", "labels")}
            blocks = average.make_table(**options).blocks + blocks
        yield Section("Model average", blocks, figures)
    if bootstrap:
        caption = "How often each term is chosen when the rows are resampled."
        # By default the bars show the first criterion that selected a model in some resample.
        valid_labels = list(bootstrap.criteria.index[bootstrap.criteria["answered"] > 0])
        label = choice.label if choice.label in valid_labels[1:] else None
        figures = [_build_figure(bootstrap, caption, criteria=label)] * (len(bootstrap.models) > 0)
        yield Section("Stability", bootstrap.summary().blocks, figures)
    if validation:
        caption = "Calibration on the fitted rows. The dotted line is corrected for optimism."
        figures = [_build_figure(validation, caption)] * validation.has_calibration
        yield Section("Validation", validation.summary().blocks, figures)
    if cross_validation:
        caption = "How well each criterion's choice predicts rows that it has not seen."
        figures = [_build_figure(cross_validation, caption)] * cross_validation.has_scores
        if choice.label in cross_validation.calibrated:
            caption = "What was observed, against what was predicted for it."
            figures.append(
                _build_figure(cross_validation, caption, kind="calibration", criterion=choice.label)
            )
        yield Section("Prediction", cross_validation.summary().blocks, figures)
    if model is not None and model.diagnostics.caption:
        figures = [PageFigure(model.diagnostics.plot_diagnostics, model.diagnostics.caption)]
        yield Section("Diagnostics", format_assumption_table(checks), figures)
    methods = [format_methods(snapshot, validation)]
    if average:
        methods.append(describe_averaging(average.coverage, average._conditional))
    yield Section("Methods", list(map(Paragraph, methods)))


def _build_figure(result: Any, caption: str, **options: Any) -> PageFigure:
    return PageFigure(lambda figure: result.plot(ax=figure, **options), caption)


def _build_effects_section(model: Fitted, labels: TableLabels, is_selected: bool) -> Section:
    try:
        effects = labels.relabel_effects(compute_effects(model, None, _LEVEL))
    except CmcError as error:
        return Section("Effects", [Paragraph(f"There are no effect plots: {error}.")])
    caption = "The chosen model's predictions as each term varies."
    caption += " These intervals do not account for the selection." * is_selected
    if effects.has_random_effects:
        caption += " The random effects are zero, so these are not averages over the groups."
    caption = f"{caption} {effects.describe_held_values(effects.by_term.values())}".strip()
    return Section("Effects", (), [PageFigure(partial(plot_effects, effects), caption)])


def _build_result_section(
    snapshot: SelectionSnapshot, failures: Iterable[str], crude: bool, **options: Any
) -> Section:
    assert snapshot.adjusted is not None
    model, choice = snapshot.adjusted.model, snapshot.overview.primary
    proof_note = "" if choice.proven else " The search could not prove this choice."
    design, heading = model.design, Paragraph(f"{choice.label} chooses this model.{proof_note}")
    blocks: list[Block] = [heading, Preformatted(design.formula)]
    blocks += [Paragraph(f"Warning: {failure}") for failure in failures]
    if categories := describe_categories(model.likelihood):
        blocks.append(Paragraph(categories))
    builder = TableBuilder.from_selection(snapshot.adjusted, snapshot.refits.design, **options)
    table = builder.build_table(crude)
    draw = partial(builder.plot_estimates, uses_labels=True)
    figure = PageFigure(draw, "The chosen model's estimates and intervals.")
    has_estimates = bool((table.data["status"] == "").any())
    return Section("Result", [*blocks, *table.blocks], [figure] * has_estimates)
