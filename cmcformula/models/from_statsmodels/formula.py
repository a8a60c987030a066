"""Translates the Python expressions of a statsmodels formula to R's syntax.

An expression keeps its text if this package evaluates it to the same values as statsmodels did.
Any other becomes a user-defined function of its columns, which patsy or formulaic evaluates.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from cmcformula.errors import CmcError
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.vectors import Vector
from cmcformula.formula.evaluation.data import read_array
from cmcformula.formula.evaluation.frame import EvaluationFrame
from cmcformula.formula.evaluation.functions import FUNCTIONS
from cmcformula.formula.parsing.syntax import (
    Node,
    deparse_node,
    make_branch_node,
    make_name_node,
    parse_expression,
)
from cmcformula.models.from_statsmodels.data import ResultData
from cmcformula.models.from_statsmodels.engines import EngineFactor, read_terms
from cmcformula.models.from_statsmodels.verification import has_same_span

# A name that is not an attribute or a keyword argument, or a quoted column name.
_NAME_PATTERN = re.compile(r"""Q\(['"](.*?)['"]\)|`(.*?)`|(?<![\w.'"])([^\W\d]\w*)\b(?!\s*=[^=])""")
_LIBRARIES = ("patsy", "formulaic")


class FormulaTranslator:
    """Collects the `functions` and `contrasts` that the translated expressions need."""

    def __init__(self, model: Any, data: ResultData, namespace: Mapping[str, Any]) -> None:
        self.functions: dict[str, Any] = {}
        self.contrasts: dict[str, Any] = {}
        self._model, self._data, self._namespace = model, data, namespace
        self._frame = EvaluationFrame(data.table, None)

    def translate_terms(self, force_intercept: bool) -> list[str]:
        """Return the terms of the right side, which start with "0" if there is no intercept."""
        terms = read_terms(self._model, self._namespace)
        products = [frozenset(factor.code for factor in term) for term in terms]
        has_intercept, texts = force_intercept or [] in terms, {}
        margins = {*products, *[frozenset()] * has_intercept}
        for code, factor in {factor.code: factor for factor in (*term for term in terms)}.items():
            node = self._translate_factor(factor)
            # formulaic codes a boolean as one column, and R does so only if the margin is present.
            lacks_margin = any(codes - {code} not in margins for codes in products if code in codes)
            if lacks_margin and not factor.is_categorical and self._get_vector(node).is_categorical:
                node = make_branch_node("call", [node], [""], "as.numeric")
            texts[code] = deparse_node(node)
        labels = [":".join(texts[factor.code] for factor in term) for term in terms if term]
        return (labels or ["1"]) if has_intercept else ["0", *labels]

    def translate_response(self, is_ordinal: bool) -> str:
        endog = pd.DataFrame(self._model.data.orig_endog)
        codes, values = list(map(str, endog.columns)), endog.to_numpy(float).T
        name = str(self._model.formula).partition("~")[0].strip()
        if len(codes) == 1:
            return self._translate_response_column(codes[0], codes[0], values[0])
        if is_ordinal:
            return make_name_node(name).text
        if len(codes) > 2:
            raise CmcError(f"the response {name} has {len(codes)} columns; it must have one or two")
        # For a categorical response, statsmodels' event is the first level, and R's the second.
        if (match := re.fullmatch(r"(.*?)\[(.*)\]", codes[0])) and codes[1].startswith(
            f"{match[1]}["
        ):
            level = match[2] if match[2] in ("False", "True") else repr(match[2])
            return self._translate_response_column(f"I({match[1]} == {level})", codes[0], values[0])
        columns = map(self._translate_response_column, codes, codes, values, strict=True)
        return f"cbind({', '.join(columns)})"

    def _translate_response_column(self, code: str, name: str, values: Any) -> str:
        if evaluated := self._evaluate_natively(code, {}):
            node, vector = evaluated
            if not vector.is_labelled and np.allclose(
                vector.values[self._data.indices], values, 1e-6, 0
            ):
                return deparse_node(node)
        return self._data.add_column(name, values)

    def _translate_factor(self, factor: EngineFactor) -> Node:
        if factor.code in self._frame.keys:
            node = make_name_node(factor.code)
            try:
                self._frame.get_variable(node).validate_text(node.text)
            except CmcError:  # statsmodels read numbers stored as text as categories
                node = make_branch_node("call", [node], [""], "factor")
        else:
            node = self._translate_expression(factor)
        if factor.coding is not None:
            self._copy_coding(node, factor.coding)
        return node

    def _translate_expression(self, factor: EngineFactor) -> Node:
        names = dict.fromkeys(filter(None, map("".join, _NAME_PATTERN.findall(factor.code))))
        columns = [name for name in names if name in self._frame.keys]
        values = {name: factor.namespace.get(name) for name in names if name not in columns}
        user_values = {name: value for name, value in values.items() if _is_user_value(value)}
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = _to_array(factor.evaluate(self._data.table), factor.is_categorical)
        except Exception as error:
            raise CmcError(
                f"cannot evaluate {factor.code} in the result's formula ({error}); pass the "
                "functions and constants that it uses, as in functions={'name': value}"
            ) from error
        r_spelling = factor.code.replace("%", "%%").replace("~", "!")
        without_contrasts = re.sub(r"^C\((\w+),.*", r"C(\1)", factor.code)
        codes = dict.fromkeys([factor.code, r_spelling, without_contrasts])
        for code, functions in product(codes, ({}, user_values)):
            evaluated = self._evaluate_natively(code, functions)
            if evaluated and self._has_same_values(evaluated[1], read_array(expected, factor.code)):
                self.functions |= functions
                return evaluated[0]
        if not columns:
            self.functions[factor.code] = expected
            return make_name_node(factor.code)
        call = re.match(r"(?:\w+\.)*([^\W\d_]\w*)\(", factor.code)
        name = stem = call[1] if call and call[1] not in ("I", "C") else "python"
        while name in FUNCTIONS or name in self.functions:
            name = f"{stem}{int(name.removeprefix(stem) or 1) + 1}"
        self.functions[name] = partial(
            _call_factor, factor.evaluate, factor.is_categorical, columns
        )
        return make_branch_node("call", [*map(make_name_node, columns)], [""] * len(columns), name)

    def _evaluate_natively(
        self, code: str, functions: dict[str, Any]
    ) -> tuple[Node, Vector] | None:
        with suppress(CmcError), warnings.catch_warnings(action="ignore"):
            node = make_name_node(code) if code in self._frame.keys else parse_expression(code)
            if node.kind not in ("name", "call"):
                node = make_branch_node("call", [node], [""], "I")
            return node, self._make_frame(functions).get_variable(node)
        return None

    def _make_frame(self, functions: dict[str, Any]) -> EvaluationFrame:
        functions = self.functions | functions
        return EvaluationFrame(self._data.table, functions) if functions else self._frame

    def _get_vector(self, node: Node) -> Vector:
        return self._make_frame({}).get_variable(node)

    def _has_same_values(self, actual: Vector, expected: Vector) -> bool:
        """Return whether the vectors give the same partition of the rows, or the same span."""
        first, second = (vector.values[self._data.indices] for vector in (actual, expected))
        if actual.is_labelled or expected.is_labelled:
            is_comparable = actual.is_categorical and expected.is_categorical
            return is_comparable and np.array_equal(pd.factorize(first)[0], pd.factorize(second)[0])
        return has_same_span(first.reshape(len(first), -1), second.reshape(len(second), -1))

    def _copy_coding(self, node: Node, coding: pd.DataFrame) -> None:
        """Set the contrasts of `node` to `coding`, unless they are already equivalent."""
        vector = self._get_vector(node)
        if not vector.is_labelled:
            return
        levels = list(vector.drop_unused_levels(self._data.indices).levels)
        coding = coding.rename(index=format_level)
        baselines = coding.index[~coding.any(axis=1)]
        is_treatment = len(baselines) == 1 and np.array_equal(
            coding.drop(baselines), np.eye(len(coding) - 1)
        )
        if is_treatment and baselines[0] in levels:
            if vector.contrast or vector.kind == "ordered" or baselines[0] != levels[0]:
                self.contrasts[node.text] = f"Treatment({baselines[0]!r})"
        elif set(levels) == set(coding.index):
            self.contrasts[node.text] = coding


def _is_user_value(value: Any) -> bool:
    library = str(getattr(value, "__module__", "")).partition(".")[0]
    return not (value is None or isinstance(value, ModuleType) or library in _LIBRARIES)


def _to_array(values: Any, is_categorical: bool) -> Any:
    if is_categorical:
        return pd.Categorical(values)
    values = np.asarray(values, dtype=float)
    return values[:, 0] if values.shape[1:] == (1,) else values


def _call_factor(
    evaluate: Callable[[Any], Any], is_categorical: bool, names: list[str], *columns: Any
) -> Any:
    return _to_array(evaluate(dict(zip(names, columns, strict=True))), is_categorical)
