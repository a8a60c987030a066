"""The printouts of lme4."""

from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter, format_quartiles
from cmcformula.report.document import Block, Preformatted, Table
from cmcformula.report.formatting.numbers import format_fixed, format_number, format_numbers
from cmcformula.report.summaries.fit_summary import format_dropped_rows, format_named_values

if TYPE_CHECKING:
    from cmcformula.likelihoods.mixed.results.fitted import MixedFitted

_MAX_CORRELATED = 12


class MixedFormatter(SummaryFormatter["MixedFitted"]):
    def get_call_arguments(self) -> dict[str, str]:
        if self.model.likelihood.is_linear:
            return {"REML": str(self.model.reml).upper()}
        return {"family": str(self.model.likelihood.family)}

    def format_summary(self) -> list[Block]:
        model = self.model
        pearson = model.diagnostics.compute_residuals("pearson")[model.obs.weights > 0]
        return [
            _format_heading(model),
            _format_criteria(model, 1),
            format_quartiles(pearson / model.sigma, "Scaled residuals"),
            _format_random_effects(model),
            self.format_coefficients("Fixed effects"),
            *_format_correlations(model),
        ]

    def format_brief(self) -> list[Block]:
        return [
            _format_heading(self.model),
            _format_criteria(self.model, 4),
            _format_random_effects(self.model, has_variances=False),
            self.format_estimates("Fixed Effects"),
        ]

    def format_selected_model(self, title: str) -> list[Block]:
        return [self.format_coefficients(title), _format_random_effects(self.model)]

    @property
    def _has_p_values(self) -> bool:
        return not self.model.likelihood.is_linear


def _format_random_effects(model: MixedFitted, has_variances: bool = True) -> Block:
    """Format the variance components, the group counts, and whether the fit is singular."""
    labels, deviations, correlations = [], [], []
    for term in model.random:
        for i, name in enumerate(term.spec.names):
            labels.append([term.name * (not i), name])
            deviations.append(term.deviations[i])
            correlations.append(format_fixed(term.correlations[i, :i], 2, "NaN"))
    if model.likelihood.is_linear:
        labels.append(["Residual", ""])
        deviations.append(model.sigma)
        correlations.append([])
    header, columns = ["Groups", "Name"], [*zip(*labels, strict=True)]
    variances = {"Variance": np.square(deviations)} if has_variances else {}
    for title, values in (variances | {"Std.Dev.": np.array(deviations)}).items():
        cells = format_numbers(values, 4)
        header.append(title)
        columns.append(tuple(cell.rjust(max(map(len, cells))) for cell in cells))
    width = max((len(cell) for row in correlations for cell in row), default=0)
    for j in range(max(map(len, correlations))):
        header.append("Corr" * (not j))
        columns.append(tuple("".join(row[j : j + 1]).rjust(width) for row in correlations))
    counts = {term.spec.group: len(term.component.levels) for term in model.random}
    groups = "; ".join(f"{group}, {count}" for group, count in counts.items())
    lines = [
        f"Number of obs: {model.obs.n}, groups:  {groups}",
        *format_dropped_rows(model.design.n_dropped),
        *["boundary (singular) fit: a variance is 0, or a correlation is 1 or -1"] * model.singular,
    ]
    rows = list(zip(*columns, strict=True))
    return Table(header, rows, "l" * len(header), "Random effects", "\n".join(lines), gap=1)


def _format_heading(model: MixedFitted) -> Block:
    family = model.likelihood.family
    if model.likelihood.is_linear:
        lines = [f"Linear mixed model fit by {'REML' if model.reml else 'maximum likelihood'}"]
    else:
        lines = [
            "Generalized linear mixed model fit by maximum likelihood (Laplace Approximation)",
            f" Family: {family.name}  ( {family.link.name} )",
        ]
    lines.append(f"Formula: {model.formula_text}")
    lines += [f"{name.title():>7}: {text}" for name, text in model.design.arguments.items()]
    return Preformatted("\n".join(lines))


def _format_criteria(model: MixedFitted, decimals: int) -> Block:
    loglik = model.estimate.loglik
    if model.reml:
        criterion = format_number(round(-2 * loglik, decimals))
        return Preformatted(f"REML criterion at convergence: {criterion}")
    aic, bic = (model.inference.compute_information_criterion(k) for k in (2, np.log(model.obs.n)))
    cells = format_numbers(np.round([aic, bic, loglik, -2 * loglik], decimals))
    names = ["AIC", "BIC", "logLik", "deviance", "df.resid"]
    return Preformatted(format_named_values(names, [*cells, str(model.statistics.df_residual)]))


def _format_correlations(model: MixedFitted) -> list[Block]:
    names = list(compress(model.layout.names, model.is_estimable))
    if model.layout.omission_note or not 1 < len(names) <= _MAX_CORRELATED:
        return []
    cov = model.estimate.solution.cov
    with np.errstate(invalid="ignore"):
        correlations = cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    rows = [
        [name, *format_fixed(correlations[i, :i], 3), *[""] * (len(names) - 1 - i)]
        for i, name in enumerate(_abbreviate_names(names, 11))
    ]
    header, align = ["", *_abbreviate_names(names, 6)[:-1]], "l" + "r" * (len(names) - 1)
    return [Table(header, rows[1:], align, "Correlation of Fixed Effects", gap=1)]


def _abbreviate_names(names: list[str], length: int) -> list[str]:
    """Shorten the names as R's ``abbreviate`` does, increasing `length` for duplicates."""
    short = [_abbreviate_name(name, length) for name in names]
    while len(set(short)) < len(set(names)):
        length += 1
        short = [
            _abbreviate_name(name, length) if short.count(current) > 1 else current
            for name, current in zip(names, short, strict=True)
        ]
    return short


def _abbreviate_name(name: str, length: int) -> str:
    """Shorten `name` to `length` from the right: vowels, lowercase, then any but initials."""
    letters = list(name)
    for is_removable in ("aeiou".__contains__, str.islower, lambda letter: letter != " "):
        for index in range(len(letters) - 1, 0, -1):
            is_too_long = len(letters) - letters.count(" ") > length
            if is_too_long and is_removable(letters[index]) and letters[index - 1] != " ":
                del letters[index]
    text = "".join(letters)
    return text.replace(" ", "") if len(text) > length else text
