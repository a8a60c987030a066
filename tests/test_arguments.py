"""Integer arguments that overflow a float."""

import pytest

from cmcformula import RIC, CmcError, Penalty, cmc, glm, simulate, step

HUGE_INTEGER = 10**400
DATA = {"y": [1, 3, 2, 5, 4, 7], "x": [1, 2, 3, 4, 5, 6], "g": list("pqpqpq")}


@pytest.mark.parametrize(
    "call",
    [
        lambda: step(glm("y ~ x", DATA), k=HUGE_INTEGER),
        lambda: glm("y ~ x", DATA, weights=HUGE_INTEGER),
        lambda: glm("y ~ x", DATA, offset=[HUGE_INTEGER] * 6),
        lambda: glm("y ~ I(x * k)", DATA, functions={"k": HUGE_INTEGER}),
        lambda: glm("y ~ g", DATA, contrasts={"g": [[HUGE_INTEGER], [0]]}),
        lambda: cmc("y ~ x", DATA, time_limit=HUGE_INTEGER),
        lambda: cmc("y ~ x", DATA, n_jobs=HUGE_INTEGER),
        lambda: cmc("y ~ x", DATA).select(size=HUGE_INTEGER),
        lambda: cmc("y ~ x", DATA).select(Penalty(lambda size: HUGE_INTEGER)),
        lambda: cmc("y ~ x", DATA).bootstrap(HUGE_INTEGER),
        lambda: RIC(c=HUGE_INTEGER),
        lambda: simulate((HUGE_INTEGER, 2), [1, 0]),
        lambda: simulate((20, 2), [1, 0], runs=HUGE_INTEGER),
    ],
)
def test_integer_beyond_float_range_raises_cmc_error(call):
    with pytest.raises(CmcError):
        call()
