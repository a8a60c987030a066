"""Each numpy kernel agrees with the loop or scalar form that numba compiles instead.

The inputs are recorded from seeded, interpreted selections, so they have the shapes, padding and
invariants of real calls. The compiled forms run as plain Python, where an index out of bounds
raises IndexError.
"""

import copy
import dataclasses
import functools
import sys
import types
import warnings
from collections import Counter, defaultdict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

from cmcformula import CmcWarning, cmc
from cmcformula.kernels import dense, elementary, routine
from cmcformula.kernels.decorators import KERNEL_SPECS
from cmcformula.search.smooth import loops

PAIRS = {function: spec for function, spec in KERNEL_SPECS.items() if spec.source is not function}
MONITORING_TOOL_ID = 4

# Maps a kernel to a function that extracts its outputs without padding or the upper triangle.
DEFINED_OUTPUTS = {
    dense.rank_scores: lambda scores, _, ranks: [ranks[: len(scores)]],
    dense.sweep_column: lambda *args: [np.tril(args[-1])],
    loops.add_dense_gram: lambda _, rows, *args: [np.tril(args[-1][: len(rows), : len(rows)])],
    loops.compute_sparse_gram: lambda view, _, out: [np.tril(out[: view.counts["stored"]])],
    loops.add_sparse_quadratic: lambda *args: [args[-1]],
    loops.find_active: lambda _, __, view: [
        view.counts, view.active[: view.counts["stored"]], view.active_index
    ],
}  # fmt: skip


def get_closure_values(function):
    """Return the row formula that `function` wraps as a 1-tuple, or () if it wraps none."""
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def get_pair_name(function):
    is_scalar_form = PAIRS[function].inline
    target = function if is_scalar_form else (*get_closure_values(function), function)[0]
    return f"{target.__module__.removeprefix('cmcformula.')}.{target.__name__}"


def build_data(seed, row_count=70):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 7)) + rng.normal(size=(row_count, 1))
    x[0] *= 4
    eta = np.clip(x @ rng.normal(0, 0.25, 7), -2, 2)
    return (
        pd.DataFrame(x)
        .add_prefix("x")
        .assign(
            f=rng.permutation(row_count) % 9,
            h=rng.permutation(row_count) % 8,
            group=np.arange(row_count) // 7,
            normal=eta + rng.normal(size=row_count),
            event=1 * (rng.random(row_count) < special.expit(eta)),
            count=rng.poisson(rng.gamma(2, np.exp(eta))),
            time=rng.gamma(3, np.exp(eta)).round(1) + 0.1,
            grade=np.digitize(eta + rng.logistic(size=row_count), [-1, 0, 1]),
        )
    )


def run_selections(seed):
    """Yield selections that together call every pair of forms."""
    data = build_data(seed)
    numeric = " + ".join(f"x{j}" for j in range(7))
    four_terms = "x0 + x1 + x2 + x3"
    for formula, family, options in [
        (f"normal ~ {numeric}", "gaussian", {}),
        (f"event ~ {numeric}", "binomial", {}),
        (f"event ~ {four_terms}", "binomial", {"link": "probit"}),
        (f"event ~ {four_terms}", "binomial", {"link": "cloglog"}),
        (f"time ~ {four_terms}", "Gamma", {"link": "log"}),
        (f"time ~ {four_terms}", "Gamma", {}),
        (f"event ~ {four_terms}", "binomial", {"link": "log"}),
        (f"count ~ {four_terms}", "poisson", {"link": "sqrt"}),
        (f"count ~ {four_terms}", "tweedie(1.5)", {}),
        (f"time ~ {four_terms}", "inverse.gaussian", {}),
        (f"count ~ {four_terms}", "negative_binomial", {}),
        (f"Surv(time, event) ~ {four_terms} + x4", "cox", {}),
        (f"event ~ {four_terms} + strata(group)", "clogit", {}),
        (f"grade ~ {four_terms}", "ordinal", {}),
        (f"grade ~ {four_terms}", "ordinal", {"link": "probit"}),
        (f"grade ~ {four_terms}", "ordinal", {"link": "cloglog"}),
        (f"grade ~ {four_terms}", "multinomial", {}),
        ("grade ~ x0 + x1 + I(x2 > 1 & grade == 3)", "ordinal", {}),
        ("grade ~ x0 + x1 + I(x2 > 1 & grade == 3)", "multinomial", {}),
    ]:
        yield cmc(formula, data, family, **options)
    # A wide design branches forwards. A tall one has sparse dummies, and absorbs a kept factor.
    tall_data = build_data(seed, 280)
    yield cmc(f"normal ~ ({numeric})^2", build_data(seed, 20), hierarchy="none", max_size=4)
    yield cmc("count ~ x0 + x1 + x2 + factor(f) + factor(h)", tall_data, "poisson")
    yield cmc(f"count ~ {four_terms} + factor(group)", tall_data, "poisson", keep=["factor(group)"])


@pytest.fixture(scope="module")
def recorded_inputs():
    """Return the arguments of calls 1, 4, 16, ... of each pair, in each selection."""
    inputs, call_counts = defaultdict(list), Counter()
    functions = {(function.__code__, get_closure_values(function)): function for function in PAIRS}

    def record_call(code, offset):
        variables = sys._getframe(1).f_locals
        function = functions[code, tuple(variables[name] for name in code.co_freevars)]
        call_counts[function] += 1
        if call_counts[function] in (1, 4, 16, 64, 256):
            arguments = [variables[name] for name in code.co_varnames[: code.co_argcount]]
            inputs[function].append(copy.deepcopy([*arguments, *variables.get("args", ())]))

    monitoring, event = sys.monitoring, sys.monitoring.events.PY_START
    monitoring.use_tool_id(MONITORING_TOOL_ID, __name__)
    monitoring.register_callback(MONITORING_TOOL_ID, event, record_call)
    for code, _ in functions:
        monitoring.set_local_events(MONITORING_TOOL_ID, code, event)
    try:
        with (
            pytest.MonkeyPatch.context() as patch,
            warnings.catch_warnings(action="ignore", category=CmcWarning),
        ):
            patch.setattr(routine, "ensure_loaded", lambda codes: False)
            for _ in run_selections(seed=0):
                call_counts.clear()
    finally:
        monitoring.free_tool_id(MONITORING_TOOL_ID)

    # `where` evaluates both branches, so recorded inputs fall outside the domains of exp and log.
    rng = np.random.default_rng(0)
    exponents = np.r_[rng.uniform(-700, 700, 200), rng.normal(size=200), 0, -700, 700]
    inputs[elementary.exp], inputs[elementary.log] = [[exponents]], [[np.exp(exponents)]]
    return inputs


@functools.cache
def build_compiled_form(function):
    """Return the source that numba compiles for `function`, calling its callees' sources too."""
    source = KERNEL_SPECS[function].source

    def substitute_form(value):
        is_kernel = isinstance(value, types.FunctionType) and value in KERNEL_SPECS
        return (lambda *args: build_compiled_form(value)(*args)) if is_kernel else value

    namespace = {name: substitute_form(value) for name, value in source.__globals__.items()}
    closure = [
        types.CellType(substitute_form(cell.cell_contents)) for cell in source.__closure__ or ()
    ]
    return types.FunctionType(source.__code__, namespace, None, source.__defaults__, tuple(closure))


class IntegerArray(np.ndarray):
    """Yields Python ints, whose comparisons add up as in numba. numpy's booleans add as OR."""

    def __getitem__(self, index):
        item = super().__getitem__(index)
        return int(item) if isinstance(item, np.integer) else item


def view_integers(value):
    is_integer_array = isinstance(value, np.ndarray) and value.dtype.kind == "i"
    return value.view(IntegerArray) if is_integer_array else value


def iterate_arrays(value, path):
    """Yield the path and the array of each field or item that is nested in `value`."""
    if isinstance(value, np.ndarray) and not value.dtype.names:
        yield path, np.asarray(value)
    elif isinstance(value, np.ndarray):
        yield from ((f"{path}.{name}", np.asarray(value[name])) for name in value.dtype.names)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from iterate_arrays(item, f"{path}.{index}")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from iterate_arrays(getattr(value, field.name), f"{path}.{field.name}")


def list_outputs(function, arguments):
    """Return the name and value of each array in `arguments` on which the forms must agree."""
    if function in DEFINED_OUTPUTS:
        return list(iterate_arrays(DEFINED_OUTPUTS[function](*arguments), "output"))
    return [
        item
        for name, argument in zip(function.__code__.co_varnames, arguments, strict=False)
        for item in iterate_arrays(argument, name)
        if name != "workspace"
    ]


def check_scalar_form(function, arguments):
    actual = np.vectorize(build_compiled_form(function), [float])(*arguments)
    assert_allclose(actual, function(*arguments), rtol=1e-15)


def check_loop_form(function, arguments):
    expected, actual = copy.deepcopy(arguments), copy.deepcopy(arguments)
    expected_result = function(*expected)
    actual_result = build_compiled_form(function)(*map(view_integers, actual))
    # A result of None converts to NaN.
    assert_allclose(np.float64(actual_result), np.float64(expected_result), rtol=1e-9, atol=1e-11)
    outputs = (list_outputs(function, values) for values in (arguments, expected, actual))
    for (name, initial), (_, numpy_values), (_, loop_values) in zip(*outputs, strict=True):
        # The forms sum in different orders, so the error scales with the largest entry written.
        is_written = np.isfinite(numpy_values)
        if initial.shape == numpy_values.shape:
            is_written &= initial != numpy_values
        tolerance = 1e-12 * np.abs(numpy_values[is_written]).max(initial=1)
        assert_allclose(loop_values, numpy_values, rtol=1e-9, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("function", PAIRS, ids=get_pair_name)
def test_compiled_form_agrees_with_numpy_form(function, recorded_inputs):
    assert recorded_inputs[function], "no input generator: add a call to run_selections"
    check = check_scalar_form if PAIRS[function].inline else check_loop_form
    with np.errstate(all="ignore"):
        for arguments in recorded_inputs[function]:
            check(function, arguments)
