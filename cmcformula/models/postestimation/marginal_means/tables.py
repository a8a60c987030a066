"""The tables of marginal means and of their pairwise comparisons."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from cmcformula.arguments import validate_flag, validate_fraction, validate_option
from cmcformula.errors import CmcError
from cmcformula.inference.multiplicity import ADJUSTMENTS, STEPWISE_METHODS, adjust_comparisons
from cmcformula.likelihoods.glm.families.links import LINKS, Link
from cmcformula.likelihoods.interfaces.outcomes import invert_band
from cmcformula.likelihoods.rows import Codes
from cmcformula.models.postestimation.marginal_means.averaging import GridMeans
from cmcformula.numerics.linalg import Floats
from cmcformula.report.formatting.estimate_table import EstimateTable
from cmcformula.report.plots.effects import format_value

_STATISTICS = ("estimate", "std_error", "df", "conf_low", "conf_high", "statistic", "p_value")
MAX_PAIR_COUNT = 50_000


class LinkScale(NamedTuple):
    """The linear predictor times `multiplier` is `link` of the response, within `eta_range`."""

    link: Link
    eta_range: tuple[float, float] = (-np.inf, np.inf)
    multiplier: float = 1.0


@dataclass(frozen=True)
class MeanEstimates:
    """The estimates from which the tables are built, without training rows.

    `labels` has a row for each of the `means`; its `compared` columns vary fastest.
    `root` is a root of the means' covariance. `df` and `pair_df` may be scalars.
    `scale` is None unless the means are back-transformed.
    """

    labels: pd.DataFrame
    compared: list[str]
    means: GridMeans
    root: Floats
    df: Any
    pair_df: Any
    scale: LinkScale | None
    level: float
    scale_note: str
    notes: tuple[str, ...]


class MarginalMeans(EstimateTable):
    """A DataFrame of marginal means, from `Fit.emmeans`, that prints with its notes.

    pandas operations on it return a base DataFrame.
    """

    _metadata = ["notes", "_estimates"]  # noqa: RUF012
    _estimates: MeanEstimates

    def pairs(
        self, adjust: str = "tukey", *, reverse: bool = False, level: float | None = None
    ) -> EstimateTable:
        """Compare each pair of means within each `by` group, as emmeans' ``pairs`` does.

        The comparisons are differences on the link scale. With ``type="response"``, they are
        ratios under the log link and odds ratios under the logit; the tests do not change.

        Parameters
        ----------
        adjust : str
            "tukey", "bonferroni", "sidak", "scheffe", "holm", "hochberg", "hommel", "fdr" (or
            "BH"), "BY" or "none". Each `by` group is one family. It applies to the intervals too,
            which for "holm" to "BY" are Bonferroni's.
        reverse : bool
            Compare each later mean with the earlier ones, instead of the opposite.
        level : float, optional
            The confidence level; by default that of the means.

        Returns
        -------
        DataFrame
            With the columns contrast, those of `by`, estimate, std_error, df, conf_low, conf_high,
            statistic and p_value.
        """
        estimates, method = self._estimates, validate_option("adjust", adjust, ADJUSTMENTS)
        level = estimates.level if level is None else validate_fraction("level", level)
        return _build_pair_table(estimates, method, validate_flag("reverse", reverse), level)


def count_pairs(labels: pd.DataFrame, compared: list[str]) -> int:
    return len(labels) * (_count_compared(labels, compared) - 1) // 2


def list_pairs(labels: pd.DataFrame, compared: list[str]) -> tuple[Codes, Codes]:
    """Return the indices of the first and second mean of each pair, with a row for each group."""
    size = _count_compared(labels, compared)
    first, second = np.array(np.triu_indices(size, 1))[:, None] + np.c_[: len(labels) : size]
    return first, second


def _count_compared(labels: pd.DataFrame, compared: list[str]) -> int:
    return int(labels[compared].nunique(dropna=False).prod())


def build_mean_table(estimates: MeanEstimates) -> MarginalMeans:
    values = _mask_undetermined(estimates.means.values, *estimates.means[2:])
    errors = np.linalg.norm(estimates.root, axis=1)
    critical_values = special.stdtrit(estimates.df, (1 + estimates.level) / 2)
    columns = _build_columns(values, errors, estimates.df, critical_values, estimates.scale)
    table = MarginalMeans(_rename_reserved(estimates.labels).assign(**columns))
    intervals = f"The intervals are at the {100 * estimates.level:g}% level."
    table.notes = _collect_notes(estimates, values, f"{estimates.scale_note} {intervals}")
    table._estimates = estimates
    return table


def _build_pair_table(
    estimates: MeanEstimates, method: str, reverse: bool, level: float
) -> EstimateTable:
    labels, compared, means = estimates.labels, estimates.compared, estimates.means
    if not (pair_count := count_pairs(labels, compared)):
        raise CmcError(
            "pairs needs two or more means in each group; name a factor in specs, or give a "
            "numeric column several values with at="
        )
    if pair_count > MAX_PAIR_COUNT:
        raise CmcError(f"there are {pair_count:,} pairs, which is too many; choose levels with at=")
    first, second = list_pairs(labels, compared)
    group_count, first, second = len(first), first.ravel(), second.ravel()
    df = np.broadcast_to(estimates.pair_df, pair_count)
    if reverse:
        order = np.lexsort((first, second))
        first, second, df = second[order], first[order], df[order]
    products = means.null_products[first] - means.null_products[second]
    scales = means.null_scales[first] + means.null_scales[second]
    values = _mask_undetermined(means.values[first] - means.values[second], products, scales)
    errors = np.linalg.norm(estimates.root[first] - estimates.root[second], axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = values / errors
    p_values, critical_values = np.full(pair_count, np.nan), np.where(errors == 0, 0, np.nan)
    for family in np.split(np.arange(pair_count), group_count):
        if len(family := family[~np.isnan(statistic[family] * df[family])]):
            adjusted = adjust_comparisons(statistic[family], df[family], method, level)
            p_values[family], critical_values[family] = adjusted

    scale, link = None, estimates.scale.link.name if estimates.scale else None
    description = "The estimates are differences. " + estimates.scale_note
    if estimates.scale and link in ("log", "logit"):
        scale = LinkScale(LINKS["log"], multiplier=estimates.scale.multiplier)
        description = (
            f"The estimates are {'odds ' * (link == 'logit')}ratios, tested on the log scale."
        )
    elif link:
        description = f"The estimates are differences on the {link} scale, not the response's."
    names = [" ".join(map(format_value, row)) for row in labels[compared].itertuples(index=False)]
    operator = "/" if scale else "-"
    table = _rename_reserved(labels.drop(columns=compared).iloc[first].reset_index(drop=True))
    table.insert(
        0,
        "contrast",
        [f"{names[i]} {operator} {names[j]}" for i, j in zip(first, second, strict=True)],
    )
    columns = _build_columns(values, errors, df, critical_values, scale)
    result = EstimateTable(table.assign(**columns, statistic=statistic, p_value=p_values))
    adjustment = "not adjusted"
    if method != "none" and (family_size := pair_count // group_count) > 1:
        adjustment = f"adjusted by the {method} method"
        adjustment += " (the intervals by Bonferroni's)" * (method in STEPWISE_METHODS)
        adjustment += f" for {family_size:,} comparisons" + " in each group" * (group_count > 1)
    description += f" The p-values and {100 * level:g}% intervals are {adjustment}."
    result.notes = _collect_notes(estimates, values, description)
    return result


def _mask_undetermined(values: Floats, null_products: Floats, null_scales: Floats) -> Floats:
    return np.where((np.abs(null_products) > 1e-7 * null_scales).any(axis=1), np.nan, values)


@np.errstate(all="ignore")
def _build_columns(
    values: Floats, errors: Floats, df: Any, critical_values: Floats, scale: LinkScale | None
) -> dict[str, Floats]:
    """Compute Wald limits and back-transform them; the errors by the delta method."""
    errors, df = (np.where(np.isnan(values), np.nan, column) for column in (errors, df))
    band = values, values - critical_values * errors, values + critical_values * errors
    if scale:
        eta, low, high = scale.multiplier * np.array(band)
        errors = errors * scale.multiplier * np.abs(scale.link.mu_eta(eta))
        band = invert_band(scale.link, scale.eta_range, (eta, low, high))
    return dict(zip(_STATISTICS, (band[0], errors, df, *band[1:]), strict=False))


def _rename_reserved(labels: pd.DataFrame) -> pd.DataFrame:
    """Append an underscore to each column name that the tables use for a statistic."""
    return labels.rename(columns={name: f"{name}_" for name in (*_STATISTICS, "contrast")})


def _collect_notes(estimates: MeanEstimates, values: Floats, description: str) -> tuple[str, ...]:
    undetermined = (
        "NaN marks what is not estimable: it depends on an empty cell or an aliased column, or a "
        "term is undefined there."
    ) * bool(np.isnan(values).any())
    return tuple(filter(None, (description.strip(), undetermined, *estimates.notes)))
