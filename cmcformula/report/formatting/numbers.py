"""Numbers formatted as R prints them."""

import math
import sys
from collections.abc import Iterable, Sequence

from cmcformula.report.document import Table

SIGNIFICANCE_LEGEND = "---\nSignif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"
_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))


def _format_nonfinite(value: float, na: str) -> str:
    return na if math.isnan(value) else "Inf" if value > 0 else "-Inf"


def format_numbers(values: Iterable[float], digits: int = 7, na: str = "NA") -> list[str]:
    """Format `values` as R's ``format(values, digits=)`` does, without padding.

    All values use fixed or scientific notation, whichever is narrower, with enough decimals to
    show each to `digits` significant digits.
    """
    numbers = [float(value) + 0.0 for value in values]  # adding zero turns -0.0 into 0.0
    n_integer, decimals, significant, exponent_width, sign = 1, 0, 1, 4, 0
    for value in filter(math.isfinite, numbers):
        mantissa, _, power = f"{abs(value):.{digits - 1}e}".partition("e")
        n_digits, exponent = max(len(mantissa.replace(".", "").rstrip("0")), 1), int(power)
        # 99999.7 rounds to 1e+05 at five digits, but has five integer digits in fixed notation.
        rounded_up = 0 < exponent <= digits and (
            abs(value) < 10**exponent - 0.5 * 10.0 ** (exponent - digits)
        )
        n_integer = max(n_integer, max(exponent + 1 - rounded_up, 1) + (value < 0))
        decimals = max(decimals, n_digits - exponent - 1)
        significant = max(significant, n_digits)
        exponent_width = max(exponent_width, len(power) + 1)
        sign = max(sign, value < 0)
    fixed_width = n_integer + decimals + (decimals > 0)
    scientific_width = sign + significant + (significant > 1) + exponent_width
    spec = f".{decimals}f" if fixed_width <= scientific_width else f".{significant - 1}e"
    return [format(x, spec) if math.isfinite(x) else _format_nonfinite(x, na) for x in numbers]


def format_number(value: float, digits: int = 7, na: str = "NA") -> str:
    """Format `value` as R's ``format(value, digits=)`` does."""
    return format_numbers([value], digits, na)[0]


def format_fixed(values: Iterable[float], decimals: int, na: str = "NA") -> list[str]:
    """Format each of `values` with `decimals` decimal places."""
    return [f"{x:z.{decimals}f}" if math.isfinite(x) else _format_nonfinite(x, na) for x in values]


def format_interval(estimate: float, low: float, high: float) -> list[str]:
    """Format an estimate and its limits to 4 digits, or enough to resolve the width to 2 digits."""
    digits = 4
    if 0 < high - low < abs(estimate) < math.inf:
        needed = math.floor(math.log10(abs(estimate))) - math.floor(math.log10(high - low)) + 2
        digits = min(max(digits, needed), 12)
    return [format_number(value, digits) for value in (estimate, low, high)]


def round_significant(value: float, digits: int) -> float:
    """Round `value` to `digits` significant digits, as R's ``signif`` does."""
    return float(f"{value:.{digits - 1}e}")


def round_small_to_zero(values: Iterable[float], digits: int = 7) -> list[float]:
    """Round values that are negligible relative to the largest to 0, as R's ``zapsmall`` does."""
    numbers = [float(value) for value in values]
    largest = max((abs(x) for x in numbers if math.isfinite(x)), default=0.0)
    decimals = max(0, math.floor(digits - math.log10(largest) + 0.5)) if largest else digits
    return [round(x, decimals) for x in numbers]


def format_p_values(values: Iterable[float], digits: int = 3, na: str = "NA") -> list[str]:
    """Format p-values as R's ``format.pval`` does."""
    numbers, epsilon = list(values), sys.float_info.epsilon
    threshold = 1e-4 if digits > 1 else 1e-3
    cells: dict[int, str] = {}
    for low, high in ((epsilon, threshold), (threshold, math.inf)):
        group = {i: p for i, p in enumerate(numbers) if low <= p < high}
        cells.update(zip(group, format_numbers(group.values(), digits), strict=True))
    bound_digits, width = max(1, digits - 2), max(map(len, cells.values()), default=0)
    if cells and bound_digits > 1 and bound_digits + 6 > width:
        bound_digits = max(1, width - 7)
    prefix = "<" if bound_digits == 1 and width <= 6 else "< "
    bound = prefix + format_number(epsilon, bound_digits)
    return [cells.get(i, bound if p < epsilon else na) for i, p in enumerate(numbers)]


def format_coefficient_table(
    header: Sequence[str],
    names: Iterable[str],
    columns: Sequence[Iterable[float]],
    kinds: str,
    *,
    digits: int = 4,
    na: str = "NA",
    title: str = "",
) -> Table:
    """Format a coefficient or analysis of deviance table as R's ``printCoefmat`` does.

    `header` names the `columns`, and `kinds` has a letter for each: "e" for estimates and
    standard errors, which share a format; "t" for a test statistic; "p" for the p-values, which
    are last and add significance codes; "z" to round small values to 0; "n" for any other number.
    ``summary.glm`` is "eetp" with 4 digits; ``print.anova`` has 5 digits and ``na=""``.
    """
    numbers = [[float(value) for value in column] for column in columns]
    test_digits = max(1, min(5, digits - 1))
    estimates = [x for column, k in zip(numbers, kinds, strict=True) if k == "e" for x in column]
    min_abs = min((abs(x) for x in estimates if math.isfinite(x) and x), default=1.0)
    decimals = max(1, digits - 1 - math.floor(math.log10(min_abs)))
    unpadded = format_numbers([round(x, decimals) for x in estimates], digits, na)
    width = max(map(len, unpadded), default=0)
    padded = (text.rjust(width) for text in unpadded)
    cells = []
    for column, kind in zip(numbers, kinds, strict=True):
        if kind == "e":
            cells.append([next(padded) for _ in column])
        elif kind == "t":
            cells.append(format_numbers([round(x, test_digits) for x in column], digits, na))
        elif kind == "p":
            cells.append(format_p_values(column, test_digits, na))
        else:
            values = round_small_to_zero(column, digits) if kind == "z" else column
            cells.append(format_numbers(values, digits, na))
    align, note = "w" + "r" * len(kinds), ""
    if kinds.endswith("p") and any(p < 0.1 for p in numbers[-1]):
        cells.append(
            [next((code for level, code in _STARS if p <= level), "") for p in numbers[-1]]
        )
        header, align, note = [*header, ""], align + "l", SIGNIFICANCE_LEGEND
    rows = list(zip(names, *cells, strict=True))
    return Table(["", *header], rows, align, title=title, note=note, gap=1)
