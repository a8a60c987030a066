"""Resolution of criterion names, and their labels."""

from collections.abc import Iterable, Sequence
from typing import Any

from cmcformula.criteria.cmc import CMC
from cmcformula.criteria.criterion import Criterion
from cmcformula.criteria.least_squares import AdjR2, Cp
from cmcformula.criteria.penalties import (
    AIC,
    BIC,
    EBIC,
    HQ,
    RIC,
    AICc,
    Bridge,
    Minimax,
    Penalty,
    Structural,
)
from cmcformula.errors import CmcError, suggest_spelling

_PENALTIES = {
    kind.__name__.lower(): kind()
    for kind in (AIC, BIC, AICc, HQ, EBIC, RIC, Minimax, Structural, Bridge)
}
_LEAST_SQUARES_CRITERIA = {"adjr2": AdjR2(), "cp": Cp()}


def resolve_criterion(criterion: Any, alpha: float | None = None) -> Criterion:
    """Convert a name to its criterion, or return a `Criterion` as is. "cmc" is CMC(alpha)."""
    if isinstance(criterion, Criterion):
        return criterion
    name = criterion.__name__ if isinstance(criterion, type) else criterion
    if not isinstance(name, str):
        raise CmcError(
            "criterion must be a name such as 'bic' or an object such as CMC(alpha=0.1), not "
            f"{criterion!r}; pass a function of the size as Penalty(f), and a size as size="
        )
    key = name.strip().lower()
    if key == "cmc":
        return CMC(alpha)
    # Names such as "qaic" are aliases: quasi families label the same criteria with a Q prefix.
    if resolved := _PENALTIES.get(key.removeprefix("q")) or _LEAST_SQUARES_CRITERIA.get(key):
        return resolved
    valid_names = ["cmc", *_PENALTIES, *_LEAST_SQUARES_CRITERIA]
    raise CmcError(
        f"no criterion is named {name!r}; the names are {', '.join(valid_names)}"
        + suggest_spelling(name, valid_names)
    )


def resolve_criteria(criteria: Any = None, alpha: float | None = None) -> tuple[Criterion, ...]:
    """Resolve and deduplicate `criteria`. Default: CMC at `alpha`, 0.9, 0.1, and all penalties."""
    if criteria is None:
        criteria = ["cmc", CMC(0.9), CMC(0.1), *_PENALTIES.values()]
    elif isinstance(criteria, str) or not isinstance(criteria, Iterable):
        criteria = [criteria]
    return tuple(dict.fromkeys(resolve_criterion(criterion, alpha) for criterion in criteria))


def make_unique_label(criterion: Criterion, criteria: Sequence[Criterion], prefix: str) -> str:
    """Return the criterion's label, numbered if it is a `Penalty` with a duplicate name."""
    label = criterion.format_label(prefix)
    if isinstance(criterion, Penalty) and criterion in criteria:
        duplicates = [other for other in criteria if other.format_label(prefix) == label]
        label += f" {duplicates.index(criterion) + 1}" * (len(duplicates) > 1)
    return label
