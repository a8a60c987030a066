"""Valid and invalid formula syntax, and the deliberate differences from R."""

import pickle
import random
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cmcformula import CmcError, CmcWarning
from cmcformula.formula import build_design
from cmcformula.formula.evaluation.functions import FUNCTIONS

rng = np.random.default_rng(3)
DATA = pd.DataFrame(
    {
        "y": rng.exponential(size=60),
        "x": rng.normal(size=60),
        "z": rng.normal(size=60),
        "t": rng.uniform(1, 5, 60),
        "k": np.tile([1, 2, 3, 4, 5], 12),
        "a": np.tile(["p", "q", "r"], 20),
        "b": np.tile(["u", "v"], 30),
        "l": rng.random(60) < 0.5,
        "xn": np.r_[np.nan, np.nan, rng.normal(size=58)],
    }
)


def get_term_labels(design):
    return [term.label for term in design.terms]


def build_columns(rhs, data=DATA, **options):
    return build_design(f"y ~ 0 + {rhs}", data, **options).build_matrix().values


def make_numbered_data(n_columns, n_rows=5):
    values = np.random.default_rng(0).normal(size=(n_rows, n_columns + 1))
    return pd.DataFrame(values, columns=["y", *(f"x{i}" for i in range(n_columns))])


@pytest.mark.parametrize(
    ("python", "r"),
    [
        ("np.log(t)", "log(t)"),
        ("C(k)", "factor(k)"),
        ("I(x**2)", "I(x^2)"),
        ("{x + z}", "I(x + z)"),
        ("(x + z)**2", "(x + z)^2"),
        ('Q("x")', "x"),
        ("np.where(l, x, np.maximum(z, 0))", "ifelse(l, x, pmax(z, 0))"),
        ("poly(x, 2, raw=True)", "poly(x, 2, raw = TRUE)"),
        ("bs(x, knots=[0, 0.5])", "splines::bs(x, knots = c(0, 0.5))"),
        ("I(k // 2)", "I(k %/% 2)"),
    ],
)
def test_python_syntax_produces_r_labels(python, r):
    actual, expected = build_design(f"y ~ {python}", DATA), build_design(f"y ~ {r}", DATA)
    assert actual.formula == expected.formula
    assert_array_equal(actual.build_matrix().values, expected.build_matrix().values)


def test_numpy_std_divides_by_n():
    assert_allclose(build_columns("I(x/np.std(x))")[:, 0], DATA.x / np.std(DATA.x))


@pytest.mark.parametrize("coding", ["Treatment('q')", "Treatment(reference='q')", "base='q'"])
def test_reference_level_is_selectable_by_name(coding):
    values = build_design(f"y ~ C(a, {coding})", DATA).build_matrix().values
    assert_array_equal(values[:, 1:], np.c_[DATA.a == "p", DATA.a == "r"])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ . - xx", "no column 'xx' in the data; did you mean"),
        ("y ~ x - log(typo)", "no column 'typo'"),
        ("y ~ scale", "no column 'scale'"),
        ("y ~ rng", "no column 'rng'"),
        ("y ~ 2:x", "write I(2:x)"),
        ("y ~ 1/x", "write I(1/x)"),
        ("y ~ 1 * x", "write I(1 * x)"),
        ("y ~ x^0.5", "write I(x^0.5)"),
        ("y ~ x + 2", "2 is not a term"),
        ("y ~ x + z | a", "random effects"),
        ("~ x", "needs a response"),
        ("y ~ x ~ z", "one ~"),
        ("y ~ log(x", "unexpected end of input"),
        ("y ~ x z", "unexpected 'z'"),
        ("y ~ d$x", "bare name"),
        ("y ~ x[1]", "subset="),
        ("y ~ I(k = 1)", "no argument 'k'"),
        ("y ~ factor(a, nmax = 3)", "no argument 'nmax'"),
        ("y ~ rank(xn)", 'na.last = "keep"'),
        ("y ~ reorder(a, x, 'mode')", "FUN must be one of mean"),
        ("y ~ addNA(ifelse(xn > 0, 'NA', 'EU'))", "rename that level"),
        ("y ~ s(x)", "write ns(x, df)"),
        ("y ~ I(0 < x < 1)", "cannot be chained"),
        ("y ~ I(l && l)", "use &"),
        ("y ~ I(a == c('p', 'q'))", "use %in%"),
        ("y ~ I(a > 1)", "no order"),
        ("y ~ log(a)", "in log(a): numbers are needed"),
        ("y ~ as.numeric(a)", "as.numeric(factor(x))"),
        ("y ~ exp10(x)", "unknown function 'exp10'"),
        ("y ~ lag(x)", "unknown function 'lag'"),
        ("y ~ I(__import__('os'))", "unknown function '__import__'"),
        ("y ~ np.load('file')", "unknown function 'load'"),
        ("y ~ x.mean()", "unknown function 'x.mean'"),
        ("y ~ poly(k, 7)", "distinct values, 5"),
        ("y ~ log(k - 1)", "log(k - 1) is infinite in 12 rows, first at index 0"),
        ("1/(k - 1) ~ x", "infinite"),
        ("y ~ I(xn - mean(xn))", "na.rm = TRUE"),
        ("y ~ mean(x)", "one value for each row"),
        ("y ~ factor(k > 9)", "only the level 'FALSE'"),
        ("y ~ relevel(a, 's')", "'p', 'q', 'r'"),
        ("y ~ relevel(k, 2)", "in quotes"),
        ("y ~ C(a, contr.sun)", "did you mean 'contr.sum'"),
        ("y ~ C(a, base = 4)", "no level 4"),
        ("cbind(y, x, z) ~ a", "3 columns"),
        ("y ~ x + offset(a)", "one column of numbers"),
    ],
)
def test_invalid_formula_errors_name_the_cause(formula, message):
    with pytest.raises(CmcError, match=re.escape(message)):
        build_design(formula, DATA)


def test_syntax_error_marks_its_position():
    with pytest.raises(CmcError) as error:
        build_design("y ~ x + * z", DATA)
    assert str(error.value).splitlines()[1:] == ["  y ~ x + * z", "          ^"]


def test_matrix_and_binary_responses_are_encoded():
    assert_array_equal(
        build_design("cbind(k, 5 - k) ~ x", DATA).response, np.c_[DATA.k, 5 - DATA.k]
    )
    for lhs, levels, success in [
        ("b", ("u", "v"), DATA.b == "v"),
        ("y > 1", ("FALSE", "TRUE"), DATA.y > 1),
        ("a == 'p'", ("FALSE", "TRUE"), DATA.a == "p"),
    ]:
        design = build_design(f"{lhs} ~ x", DATA)
        assert design.response_levels == levels
        assert_array_equal(design.response, success)


def test_response_is_dropped_from_right_hand_side():
    with pytest.warns(CmcWarning, match="dropped from the right"):
        assert get_term_labels(build_design("y ~ y + x", DATA)) == ["x"]


def test_undefined_values_drop_rows_with_a_warning():
    with pytest.warns(CmcWarning, match=r"log\(x\) is undefined"):
        design = build_design("y ~ log(x)", DATA)
    assert list(design.index) == list(DATA.index[DATA.x > 0])
    assert len(build_design("y ~ ifelse(x > 0, log(x), 0)", DATA).response) == 60


def test_removed_variable_drops_no_rows():
    design = build_design("y ~ . - xn", DATA)
    assert len(design.response) == 60
    assert design.notes == ("2 rows kept that R would drop for missing xn.",)


def test_dot_includes_column_named_like_response_function():
    assert get_term_labels(build_design("log(y) ~ .", DATA[["y"]].assign(log=DATA.x))) == ["log"]


def test_interaction_has_one_slope_per_level():
    names = build_design("y ~ x:z + x:a", DATA).build_matrix().names
    assert names == ("(Intercept)", "x:z", "x:ap", "x:aq", "x:ar")


def test_first_power_is_identity_and_update_removes_offset():
    assert get_term_labels(build_design("y ~ (x + z)^1", DATA)) == ["x", "z"]
    design = build_design("y ~ x + offset(t)", DATA).update_formula(". ~ . - offset(t)")
    assert design.formula == "y ~ x"
    assert not design.offset.any()


@pytest.mark.parametrize("operator", "*/")
def test_empty_left_operand_yields_right_operand(operator):
    assert get_term_labels(build_design(f"y ~ (a - a) {operator} x", DATA)) == ["x"]


def test_poly_skips_missing_values():
    assert_allclose(build_columns("poly(xn, 2)"), build_columns("poly(xn, 2)", DATA.dropna()))


def test_poly_does_not_depend_on_units():
    assert_allclose(build_columns("poly(I(1e150 * x), 4)"), build_columns("poly(x, 4)"), atol=1e-12)


def compute_exact_polynomials(values, degree):
    """Apply Gram-Schmidt to the powers of `values` in rational arithmetic."""
    x, basis = np.array([Fraction(int(value)) for value in values]), []
    for j in range(degree + 1):
        basis.append(x**j - sum(q * (q @ x**j) / (q @ q) for q in basis))
    return np.array([np.sign(q) * np.sqrt((q * q / (q @ q)).astype(float)) for q in basis[1:]]).T


@pytest.mark.parametrize(
    ("values", "degree"), [([*range(18, 45), 99999], 6), (np.arange(1, 30) ** 3, 18)]
)
def test_poly_is_accurate_on_skewed_values(values, degree):
    data = {"y": np.arange(len(values)), "x": values}
    design = build_design(f"y ~ 0 + poly(x, {degree})", data)
    exact = compute_exact_polynomials(values, degree).astype(float)
    assert_allclose(design.build_matrix().values, exact, rtol=0, atol=1e-12)
    assert_allclose(
        design.encode_new_data({"x": values[-2:]}).values, exact[-2:], rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("n_levels", [50, 200])
def test_an_ordered_factor_with_many_levels_has_orthonormal_contrasts(n_levels):
    scores = np.arange(n_levels)
    coding = build_design("y ~ ordered(k)", {"y": scores, "k": scores}).build_matrix().values[:, 1:]
    assert_allclose(coding.T @ coding, np.eye(n_levels - 1), rtol=0, atol=1e-12)
    assert_allclose(
        coding[:, :5], compute_exact_polynomials(scores, 5).astype(float), rtol=0, atol=1e-12
    )


def test_ifelse_preserves_factor_labels():
    names = build_design("y ~ 0 + ifelse(l, factor(a), 'none')", DATA).build_matrix().names
    assert [name.rpartition(")")[2] for name in names] == ["none", "p", "q", "r"]


def test_integer_levels_and_computed_columns_have_expected_names():
    names = build_design("y ~ factor(l * 1e5) + cbind(x, z^2)", DATA).build_matrix().names
    assert names[1:] == ("factor(l * 1e+05)100000", "cbind(x, z^2)x", "cbind(x, z^2)2")


def test_knots_on_the_boundary_are_dropped():
    design = build_design("y ~ bs(pmax(k, 3), df = 3, degree = 1)", DATA)
    assert_allclose(design.build_matrix().values[:, 1:], np.c_[DATA.k == 4, DATA.k == 5])


def test_prediction_reuses_training_statistics():
    design = build_design("y ~ 0 + I(x - mean(x)) + I(scale(`z`)^2):scale(z)", DATA)
    standardized = (2 - DATA.z.mean()) / DATA.z.std()
    assert_allclose(
        design.encode_new_data({"x": 1, "z": 2}).values, [[1 - DATA.x.mean(), standardized**3]]
    )


def test_new_values_are_ranked_against_training_values():
    design = build_design("y ~ 0 + rank(x)", {"y": [1, 2, 3, 4], "x": [30, 10, 20, 20]})
    assert_array_equal(
        design.encode_new_data({"x": [20, 25, 5, None]}).values.T, [[2.5, 3.5, 0.5, np.nan]]
    )


def test_multivariate_polynomial_has_no_degree():
    assert build_design("y ~ poly(I(cbind(x, z)), 2)", DATA).terms[0].degree is None


def test_bs_warns_outside_boundary_knots():
    with pytest.warns(CmcWarning, match="beyond its boundary"):
        build_design("y ~ bs(t)", DATA).encode_new_data({"t": [9]})


def winsorize(x, limit):
    return x.clip(-limit, limit)


def test_user_defined_functions_and_constants_are_picklable():
    functions = {"winsorized": winsorize, "cap": 0.5, "edges": [0, 2, 5]}
    design = build_design(
        "y ~ winsorized(x, limit = cap) + cut(t, edges)", DATA, functions=functions
    )
    expected = np.c_[np.ones(60), DATA.x.clip(-0.5, 0.5), DATA.t > 2]
    assert_array_equal(design.build_matrix().values, expected)
    assert_array_equal(pickle.loads(pickle.dumps(design)).encode_new_data(DATA).values, expected)


def test_user_defined_functions_support_text_and_matrices():
    functions = {"upper": lambda s: s.str.upper(), "both": lambda x: np.c_[x, x**2]}
    names = build_design("y ~ upper(b) + both(x)", DATA, functions=functions).build_matrix().names
    assert names[1:] == ("upper(b)V", "both(x)1", "both(x)2")
    with pytest.raises(CmcError, match=r"in upper\(x\): the function raised AttributeError"):
        build_design("y ~ upper(x)", DATA, functions=functions)


def test_polynomial_terms_report_and_reduce_their_degree():
    design = build_design("y ~ I(x^3) + I((z - 1)^2) + I(t^0.5) + poly(t, raw = T, deg = 3)", DATA)
    assert design.terms[3].format_at_degree(2) == "poly(t, raw = T, deg = 2)"
    design = build_design("y ~ poly(x, 3) + poly(z, t, degree = 2) + poly(t, 2):a", DATA)
    assert [term.degree for term in design.terms] == [3, None, None]
    lower = design.select_terms(["poly(x, 2)"])
    assert lower.formula == "y ~ poly(x, 2)"
    assert_allclose(lower.encode_new_data(DATA[:4]).values, design.build_matrix().values[:4, :3])


def test_find_term_normalises_term_labels():
    design = build_design(
        "y ~ I(x^2) + log(t) + a:(z > 0) + `my k`", DATA.assign(**{"my k": DATA.k})
    )
    names = ["I( x**2 )", "np.log(t)", "my k", "(z>0) : a", "a:z > 0"]
    assert [design.find_term(name) for name in names] == [0, 1, 2, 3, 3]
    with pytest.raises(CmcError, match=re.escape("did you mean 'log(t)'")):
        design.find_term("t")


def test_update_formula_respects_same_rows():
    design = build_design("y ~ x + xn", DATA)
    assert len(design.update_formula(". ~ . - xn").response) == 60
    assert len(design.update_formula(". ~ . - xn", same_rows=True).response) == 58
    with pytest.raises(CmcError, match=r"xn \(2\); the rows in use would change"):
        build_design("y ~ x", DATA).update_formula("~ . + xn", same_rows=True)


def test_take_rows_preserves_encoding_and_drops_absent_levels():
    design = build_design("y ~ a + poly(xn, 2) + offset(t)", DATA, weights="k")
    resampled = design.take_rows([4, 1, 1])
    assert list(resampled.index) == [6, 3, 3]
    assert_array_equal(
        resampled.build_matrix().values,
        design.select_terms(["poly(xn, 2)"]).build_matrix().values[[4, 1, 1]],
    )
    assert "a lacks" in resampled.notes[-1]
    assert_array_equal(
        np.c_[resampled.response, resampled.weights, resampled.offset],
        DATA.loc[[6, 3, 3], ["y", "k", "t"]],
    )


def test_formulas_support_thousands_of_terms():
    data = make_numbered_data(5000)
    rhs = " + ".join(data.columns[1:])
    design = build_design("y ~ .", data)
    assert design.formula == f"y ~ {rhs}"
    assert_array_equal(build_columns(rhs, data), data.iloc[:, 1:])
    assert_allclose(build_columns(f"I({rhs})", data)[:, 0], data.iloc[:, 1:].sum(axis=1))
    assert len(build_design("y ~ .^8", make_numbered_data(8)).terms) == 255


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        (".^10", "too many terms"),
        (".^1e9", "too many terms"),
        ("*".join(f"x{i}" for i in range(40)), "too many terms"),
        (":".join(f"(x{i} > 0)" for i in range(40)), "exceeds the limits"),
        ("(" * 5000 + "x0" + ")" * 5000, "nested more than"),
        ("-" * 5000 + "x0", "nested more than"),
        ("I(" + "^".join(["x0"] * 5000) + ")", "nested more than"),
        ("I(x0 %in% 1:1e12)", "sequence"),
    ],
    ids=lambda text: text[:12],
)
def test_exceeding_formula_limits_raises_cmc_error(rhs, message):
    with pytest.raises(CmcError, match=message):
        build_design(f"y ~ {rhs}", make_numbered_data(40))


def test_nesting_below_depth_limit_is_accepted():
    design = build_design("y ~ " + "abs(" * 95 + "x" + ")" * 95, DATA)
    assert_array_equal(pickle.loads(pickle.dumps(design)).build_matrix().values[:, 1], DATA.x.abs())


def test_exceeding_memory_limit_raises_cmc_error():
    data = {"y": np.arange(40_000.0), "g": np.arange(40_000)}
    with pytest.raises(CmcError, match="8 GiB"):
        build_design("y ~ factor(g)", data)


def generate_random_formulas(seed, count):
    rng = random.Random(seed)
    atoms = [
        *DATA.columns,
        *DATA.columns,
        "o",
        "d",
        *["0", "1", "2", "3", ".5", "1e308", "-1", "NA", "TRUE", "NULL", "Inf", "."],
    ]
    atoms += ["'p'", "''", "`a`", "c(1, 3)", "sum", "'2020-01-01'", "poly(x, 2)", "poly(x, 1)"]
    functions = [*FUNCTIONS, *["C", "cbind", "cut", "factor", "poly", "bs", "ns", "I"] * 4]
    operators = [
        *[
            "+",
            "+",
            "+",
            "-",
            "*",
            ":",
            "/",
            "^",
            "%in%",
            "%%",
            "%/%",
            "==",
            "<",
            ">=",
            "&",
            "|",
            "~",
        ]
    ]
    keywords = [
        "df",
        "degree",
        "knots",
        "levels",
        "labels",
        "ref",
        "base",
        "raw",
        "na.rm",
        "Boundary.knots",
        "x",
        "sep",
        "exclude",
        "by",
    ]

    def draw_expr(depth):
        choice = rng.random()
        if depth == 0 or choice < 0.25:
            return rng.choice(atoms)
        if choice < 0.7:
            arguments = [draw_expr(depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3]))]
            if rng.random() < 0.25:
                arguments.append(f"{rng.choice(keywords)} = {draw_expr(depth - 1)}")
            return f"{rng.choice(functions)}({', '.join(arguments)})"
        if choice < 0.78:
            return f"{rng.choice(['-', '!', '', ''])}({draw_expr(depth - 1)})"
        return f"{draw_expr(depth - 1)} {rng.choice(operators)} {draw_expr(depth - 1)}"

    for _ in range(count):
        response = draw_expr(1) if rng.random() < 0.15 else "y"
        text = f"{response} ~ {draw_expr(rng.choice([1, 2, 3]))}"
        while rng.random() < 0.15:
            index = rng.randrange(len(text) + 1)
            text = (
                text[:index]
                + rng.choice("()[]{}`'\"\\,=~%$#.;\n\0é²٣e0L ")
                + text[index + rng.randrange(2) :]
            )
        yield text


@pytest.mark.filterwarnings("ignore::cmcformula.CmcWarning")
def test_fuzzed_formulas_build_or_raise_cmc_error(seed=0, count=6000):
    data = DATA.assign(
        o=pd.Categorical(DATA.a, ordered=True), d=pd.date_range("2019-12-01", periods=60)
    )
    built_count = 0
    for text in generate_random_formulas(seed, count):
        try:
            design = build_design(text, data)
            matrix = design.build_matrix()
            assert np.isfinite(matrix.values).all(), text
            assert matrix.values.shape == (len(design.response), len(matrix.names)), text
            assert np.isfinite(design.build_blocks().values).all(), text
            built_count += 1
            design.encode_new_data(data[:2])
        except CmcError:
            continue
        rebuilt = build_design(design.formula, data)
        assert len(rebuilt.terms) == len(design.terms), text
    assert built_count > count // 10


def test_pairwise_interactions_of_120_columns_are_accepted():
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 121))).add_prefix("x")
    assert len(build_design("x0 ~ .^2", wide).terms) == 120 * 121 // 2
