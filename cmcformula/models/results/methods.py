"""Generates the methods paragraph that describes a selection."""

from collections.abc import Iterator, Sequence

from cmcformula.errors import (
    AliasingWarning,
    BoundaryWarning,
    ClusterWarning,
    ConvergenceWarning,
    DispersionWarning,
    PerfectFitWarning,
    SeparationWarning,
)
from cmcformula.formula import Design
from cmcformula.likelihoods.binding import bind_design
from cmcformula.likelihoods.interfaces.outcomes import OrderedCategories
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.wald.selection_loss import WaldLoss
from cmcformula.models.results.adjusted_summary import describe_inference
from cmcformula.models.results.kept_terms import describe_double_selection
from cmcformula.models.results.overview import count_sample
from cmcformula.models.results.refits import Refits
from cmcformula.models.results.snapshot import SelectionSnapshot
from cmcformula.models.results.validation import Validation
from cmcformula.report.summaries.sample import Sample
from cmcformula.report.summaries.selection_summary import (
    SelectionOverview,
    compare_terms,
    format_count,
    format_unproven_sizes,
)
from cmcformula.version import __version__

_MAX_NAMES = 25
_TSAO_CITATION = 'M. Tsao, "Sparse maximum likelihood estimation for regression models"'
# The clause that describes a model with a warning of each category.
_WARNING_CLAUSES = {
    SeparationWarning: "there was separation, so some coefficients have no finite estimate and "
    "their Wald tests and intervals are invalid",
    ConvergenceWarning: "the fit did not converge, so the estimates may not be the maximum",
    BoundaryWarning: "the estimates lay on the boundary of the parameter space",
    AliasingWarning: "some columns were aliased and have no coefficient",
    PerfectFitWarning: "no residual variation was left",
    DispersionWarning: "the dispersion differed from what the likelihood assumes",
    ClusterWarning: "the clusters were too few for reliable robust errors",
}


def format_list(names: Sequence[str]) -> str:
    """Join `names` for a sentence, abbreviating a list of more than _MAX_NAMES."""
    if len(names) > _MAX_NAMES:
        return f"{', '.join(names[:10])} and {len(names) - 10:,} others"
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def format_methods(snapshot: SelectionSnapshot, validation: Validation | None) -> str:
    """Describe the data, the candidates, the search, the criterion, its choice and inference."""
    refits, view = snapshot.refits, snapshot.overview
    sentences = [*_describe_data(refits, view), *_describe_models(refits, view)]
    sentences += [_describe_search(view), _describe_criterion(view)]
    sentences += _describe_choice(view, refits.design)
    sentences += _describe_warnings(refits, view.primary.size)
    if snapshot.adjusted:
        sentences.append(describe_inference(snapshot.adjusted))
    if validation:
        sentences.append(validation.methods())
    return " ".join(filter(None, [*sentences, f"We used cmcformula {__version__} for Python."]))


def format_average_methods(
    refits: Refits, view: SelectionOverview, coverage: str, conditional: bool
) -> str:
    """Describe the data, the candidates and an average, whose `coverage` names its models."""
    sentences = [*_describe_data(refits, view), *_describe_models(refits, view)]
    sentences += _describe_warnings(refits, None)
    sentences.append(describe_averaging(coverage, conditional))
    return " ".join(filter(None, [*sentences, f"We used cmcformula {__version__} for Python."]))


def describe_averaging(coverage: str, conditional: bool) -> str:
    scope = (
        "only the models that have its term (the conditional average)"
        if conditional
        else "all these models, as zero where its term is absent (the full average)"
    )
    return (
        f"{coverage.replace('Average', 'We averaged', 1)} Each weight was proportional to "
        "exp(-delta / 2), where delta is the difference from the best model. Each coefficient was "
        f"averaged over {scope}, with an unconditional standard error that includes the variation "
        "between models (Burnham and Anderson, 2004). A term's importance is the summed weight of "
        "the models that have it."
    )


def describe_categories(likelihood: Likelihood) -> str:
    """Describe the level order or baseline of a categorical response; "" for other responses."""
    outcome = likelihood.make_fold_scorer().outcome
    if isinstance(outcome, OrderedCategories):
        return f"The categories, from lowest to highest, were {format_list(outcome.levels)}."
    return f"The baseline category was {outcome.levels[0]}." if outcome.levels else ""


def _describe_data(refits: Refits, view: SelectionOverview) -> Iterator[str]:
    """Describe the response and the rows, including any that are held out."""
    design, likelihood, holdout = refits.design, refits.selector.likelihood, refits.holdout
    if holdout:
        design = holdout.design.select_terms(())
        likelihood = bind_design(likelihood, design)
    data, obs = count_sample(likelihood, design).format_size(), likelihood.obs
    if subset := design.arguments.get("subset"):
        data += f" from {_describe_argument('subset', subset)}"
    causes = {"missing values": design.n_dropped, "zero weight": len(obs.weights) - obs.n}
    if dropped := [f"{format_count(n, 'row')} with {cause}" for cause, n in causes.items() if n]:
        data += f", after dropping {format_list(dropped)}"
    event = likelihood.make_prediction_model().get_event_label(design)
    response = f"the probability of {event}" if event else design.response_label
    yield f"We modelled {response} by {view.wording.model}, using {data}."
    yield describe_categories(likelihood)
    group_noun = "group"
    if design.strata:
        name, count = design.strata.name, len(design.strata.levels)
        if view.wording.unit == "case":
            group_noun = "matched set"
            yield f"There were {format_count(count, group_noun)}, defined by {name}."
        else:
            strata = "1 stratum" if count == 1 else f"{count:,} strata"
            yield f"Every model was stratified by {name} ({strata})."
    if holdout:
        design = holdout.select_terms(())
        held_out = count_sample(bind_design(refits.selector.likelihood, design), design)
        yield _describe_holdout(view.sample, held_out, group_noun)


def _describe_holdout(selecting: Sample, held_out: Sample, group_noun: str) -> str:
    if held_out.group_count:
        held_text, other_text = (
            f"{format_count(part.group_count, group_noun)} ({part.format_size()})"
            for part in (held_out, selecting)
        )
    elif held_out.is_unweighted and selecting.is_unweighted:
        held_text, other_text = f"{held_out.row_count:,} of them", f"{selecting.row_count:,}"
    else:
        held_text, other_text = held_out.format_size(), selecting.format_size()
    return f"We set {held_text} aside at random, and selected the model on the other {other_text}."


def _describe_warnings(refits: Refits, size: int | None) -> Iterator[str]:
    chosen = () if size is None else refits.get_model(size).warnings
    by_model = {"the full model": refits.full_warnings, "the chosen model": chosen}
    for category, clause in _WARNING_CLAUSES.items():
        models = [name for name in by_model if any(isinstance(w, category) for w in by_model[name])]
        if models:
            yield f"In {format_list(models)}, {clause}."


def _describe_models(refits: Refits, view: SelectionOverview) -> Iterator[str]:
    loss, design = refits.selector.selection_loss, (refits.holdout or refits).design
    yield from view.wording.sentences
    if isinstance(loss, WaldLoss) and loss.uses_one_way_sum(refits.selector.submodel_fitter):
        yield (
            "The multi-way covariance of the coefficients under selection was not positive "
            "definite, so these statistics used the sum of the one-way covariances, which is "
            "conservative."
        )
    if view.sample.counts_events and loss.penalty_nobs == view.sample.nobs:
        yield f"The number of {view.sample.unit}s was the sample size in penalties."
    shared = ["no intercept"] * (not design.intercept)
    shared += [_describe_argument("offset", offset) for offset in design.offset_labels]
    if weights := design.arguments.get("weights"):
        shared.append(_describe_argument("prior weight", weights))
    if shared:
        yield f"Every model had {format_list(shared)}."
    terms = format_count(len(view.terms), "candidate term")
    if 0 < len(view.terms) <= _MAX_NAMES:
        terms += f" ({format_list(view.terms)})"
    constraints = view.constraints and f", under these constraints: {view.constraints}"
    yield f"The {terms} gave {view.model_count_text}{constraints}."
    yield describe_double_selection(refits.selector)


def _describe_argument(noun: str, text: str) -> str:
    return f"a given {noun}" if text == "<array>" else f"the {noun} {text}"


def _describe_search(view: SelectionOverview) -> str:
    best = view.wording.best
    if not (unproven := format_unproven_sizes(view.sizes)):
        return f"An exact branch-and-bound search found the model with {best} at each size."
    return (
        f"We searched by branch and bound for the model with {best} at each size. "
        f"{view.unproven_cause}, so the best model found is not proven best at {unproven}."
    )


def _describe_criterion(view: SelectionOverview) -> str:
    primary = view.primary
    cmc_name = f"the constrained minimum criterion (CMC; {_TSAO_CITATION})"
    name = cmc_name if primary.region else primary.label
    if primary.size is None:
        outcome = "was undefined" if primary.is_undefined else "had no answer"
        return f"No model was chosen, because {name} {outcome} here."
    if not primary.region:
        direction = "maximizing" if primary.label == "AdjR2" else "minimizing"
        return f"We chose among them by {direction} {name}."
    level = f"alpha = {primary.alpha:g}"
    quantile = f"the {1 - primary.alpha:.10g} quantile of the"
    if primary.gamma is not None:
        level, cutoff = f"gamma = {primary.gamma:g}", f"which is n^{primary.gamma:g}"
    elif primary.denominator is not None:
        degrees = f"{view.df} and {primary.denominator} degrees"
        cutoff = f"{view.df} times {quantile} F distribution on {degrees} of freedom"
    else:
        degrees = format_count(view.df, "degree")
        cutoff = f"{quantile} chi-squared distribution on {degrees} of freedom"
    if primary.multiplier != 1:
        cutoff += f", times {primary.multiplier:.2f} to allow for the small number of imputations"
    statistic = {
        "wald": "Wald distance from the full model's estimate",
        "f": "excess deviance over the full model, divided by that model's Pearson dispersion,",
    }.get(primary.region, view.wording.statistic)
    return (
        f"We chose among them by {name} at {level}: the smallest model whose {statistic} is at "
        f"most {primary.cutoff:.2f}, {cutoff}."
    )


def _describe_choice(view: SelectionOverview, design: Design) -> Iterator[str]:
    reported, chosen = view.primary, view.primary.terms
    if chosen is None:
        return
    statistic = f" (statistic {reported.value:.2f})" * bool(reported.region)
    caveat = "; the search did not prove this choice" * (not reported.proven)
    yield f"The chosen model{statistic} holds {format_list(chosen) or 'none of the terms'}{caveat}."
    for row in view.choices:
        is_aic_or_bic = row.label.removeprefix("Q") in ("AIC", "BIC")
        if is_aic_or_bic and row.terms is not None and row.label != reported.label:
            changes = ", and ".join(_describe_changes(design, chosen, row.terms))
            yield f"{row.label} {f'would {changes}' if changes else 'chooses the same model'}."


def _describe_changes(design: Design, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """Describe how `new` differs from `old`. A line that becomes a curve is not a dropped term."""
    (added, dropped), replacements = compare_terms(old, new), []
    for curve in design.spec.fixed.curves:
        linear, term = design.terms[curve.linear].label, design.terms[curve.term]
        forms = {linear, term.label, *map(term.format_at_degree, range(2, term.degree or 0))}
        for before, after in zip(forms & {*dropped}, forms & {*added}, strict=False):
            replacements.append(f"{before} with {after}")
            dropped.remove(before)
            added.remove(after)
    changes = {"replace": replacements, "add": added, "drop": dropped}
    yield from (f"{verb} {format_list(terms)}" for verb, terms in changes.items() if terms)
