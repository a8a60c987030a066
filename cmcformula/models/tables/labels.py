"""The arguments labels= and scale=, and the text that names a table's blocks and rows."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from cmcformula.arguments import is_number
from cmcformula.errors import CmcError, suggest_name
from cmcformula.formula import Design
from cmcformula.formula.coding.levels import format_level
from cmcformula.formula.coding.text_checks import format_items
from cmcformula.formula.design.level_coding import ColumnPart
from cmcformula.formula.design.reference_grid import find_input_columns
from cmcformula.formula.evaluation.label_usage import LABEL_FUNCTIONS
from cmcformula.formula.parsing.syntax import make_name_node
from cmcformula.models.tables.blocks import (
    TableRow,
    TermBlock,
    compute_basis_slope,
    find_indicators,
)
from cmcformula.report.plots.effects import ModelEffects

_TIMES = " \N{MULTIPLICATION SIGN} "


class TableLabels:
    """The labels and units of the variables of `design`, which is a submodel of `candidates`.

    A key may name any data column or candidate, so that one mapping serves every selected model.
    """

    def __init__(self, design: Design, candidates: Design, labels: Any, scale: Any) -> None:
        self._design, self._spec, self._candidates = design, design.spec, candidates.spec
        self._indicators = find_indicators(design)
        self._labels = dict(map(self._read_label, _list_items("labels", labels, "'Age'")))
        self._scales = dict(map(self._read_scale, _list_items("scale", scale, "10")))

    def _resolve_name(self, argument: str, name: Any) -> str:
        """Return the data column, variable or term that `name` spells, ignoring whitespace."""
        specs = self._candidates, self._spec
        known = [*specs[0].frame.keys, *(label for spec in specs for label in spec.fixed.variables)]
        known += [term.label for spec in specs for term in spec.fixed.terms]
        text = str(name)
        matches = (k for k in known if "".join(k.split()) == "".join(text.split()))
        if (match := text if text in known else next(matches, None)) is None:
            hint = suggest_name(text, known) or f"; the names include {format_items(known[::-1])}"
            raise CmcError(f"{argument} has the key {name!r}, which is no term or column{hint}")
        return match

    def _read_label(self, item: tuple[Any, Any]) -> tuple[Any, str]:
        key, text = item
        if not isinstance(text, str):
            raise CmcError(
                f"labels[{key!r}] must be a string, not {text!r}; name a level with a pair, as in "
                "labels={('sex', 'F'): 'Female'}"
            )
        if not (isinstance(key, tuple) and len(key) == 2):
            return self._resolve_name("labels", key), text
        name, level = self._resolve_name("labels", key[0]), format_level(key[1])
        for label, variable in self._spec.fixed.variables.items():
            if name in self._list_names(label) and variable.vector.levels:
                original = self._candidates.fixed.variables.get(label, variable).vector.levels
                if level not in original:
                    raise CmcError(
                        f"labels has the key {key!r}, but the levels of {label} are "
                        f"{format_items(original)}"
                    )
        return (name, level), text

    def _read_scale(self, item: tuple[Any, Any]) -> tuple[str, float]:
        key, units = item
        if not (is_number(units) and units):
            raise CmcError(f"scale[{key!r}] must be a nonzero number, such as 10, not {units!r}")
        name, spec = self._resolve_name("scale", key), self._candidates
        variables = {**spec.fixed.variables, **self._spec.fixed.variables}
        users = [v for v, node in spec.fixed.nodes.items() if name in (v, *node.iter_names())]
        users += [name] * (name not in spec.frame.keys)
        if users and not any(
            v in variables and name in self._list_names(v) and not variables[v].vector.levels
            for v in users
        ):
            raise CmcError(
                f"scale has the key {key!r}, but the model uses it only as {users[0]!r}; a "
                "key must be a numeric variable as the formula writes it, such as 'log(x)'"
            )
        return name, float(units)

    def _list_names(self, label: str) -> list[str]:
        """List the variable's keys: its label, and any column of which it is only a coding."""
        spec = self._spec if label in self._spec.fixed.nodes else self._candidates
        if (node := spec.fixed.nodes.get(label)) is None:
            return [label]
        columns = find_input_columns(spec.frame, node)
        is_coding = node.kind == "name" or bool(spec.fixed.variables[label].vector.names)
        if node.kind == "call" and node.value in LABEL_FUNCTIONS:
            is_coding = node.operands[0].kind == "name"
        return [label, *columns] if is_coding and len(columns) == 1 else [label]

    def _look_up[T](
        self, values: Mapping[Any, T], label: str, level: str | None = None
    ) -> T | None:
        keys = (name if level is None else (name, level) for name in self._list_names(label))
        return next((values[key] for key in keys if key in values), None)

    def format_variable(self, label: str) -> str:
        """Return the variable's label, or else its expression with any labelled columns renamed."""
        if (text := self._look_up(self._labels, label)) is not None:
            return text
        node = self._spec.fixed.nodes.get(label)
        if node is None or node.kind == "name":
            return node.value if node else label
        texts = {
            make_name_node(n).text: self._labels[n] for n in node.iter_names() if n in self._labels
        }
        return re.sub(
            r'`[^`]*`|"[^"]*"|[\w.]+\(?', lambda match: texts.get(match[0], match[0]), label
        )

    def format_level(self, variable: str, level: str) -> str:
        text = self._look_up(self._labels, variable, level)
        return level if text is None else text

    def relabel_effects(self, effects: ModelEffects) -> ModelEffects:
        """Return `effects` with the labels of its data columns and of their levels."""
        codings = {self._list_names(label)[-1]: label for label in self._spec.fixed.variables}

        def format_name(column: Any) -> str:
            return self._look_up(self._labels, codings.get(column, column)) or column

        def format_value(column: Any, value: Any) -> Any:
            text = self._look_up(self._labels, codings.get(column, column), format_level(value))
            return value if text is None else text

        by_term = {}
        for key, effect in effects.by_term.items():
            axes = [
                axis
                if index == 0 and effect.rug is not None
                else axis.map(partial(format_value, axis.name))
                for index, axis in enumerate(effect.axes)
            ]
            axes = [axis.rename(format_name(axis.name)) for axis in axes]
            totals = {format_name(name): total for name, total in effect.level_totals.items()}
            by_term[key] = replace(effect, axes=axes, level_totals=totals)
        held = {format_name(k): format_value(k, v) for k, v in effects.reference_values.items()}
        return replace(effects, by_term=by_term, reference_values=held)

    def format_block(self, block: TermBlock) -> str:
        """Format the heading of `block`, with its units and conditions."""
        text = self._labels.get(block.label) or _TIMES.join(
            map(self.format_variable, block.variables)
        )
        parts = block.rows[0].parts
        details = [units for part in parts if (units := self._format_units(part, len(parts) > 1))]
        if not details and len(parts) == 1 and parts[0].variable in self._indicators:
            details.append("1 vs 0")
        details += [f"at {self._format_conditions(block.conditions)}"] * bool(block.conditions)
        return f"{text} ({', '.join(details)})" if details else text

    def _format_units(self, part: ColumnPart, names_variable: bool) -> str:
        """Format the units of `part`. A linear basis has those of its data column."""
        units, label = self._get_units(part), part.variable
        amount = f"{units:,.6g}" if units else "unit"
        if self._spec.fixed.variables[label].vector.names:
            column = self._list_names(label)[-1]
            return f"per {amount} of {self._labels.get(column, column)}"
        suffix = f" of {self.format_variable(label)}" * names_variable
        return f"per {amount}{suffix}" if units else ""

    def format_row(self, row: TableRow) -> str:
        """Format the levels of `row`; "" if it has none."""
        variables = self._spec.fixed.variables
        parts = [part for part in row.parts if variables[part.variable].vector.levels]
        # A factor with no reference level gives a separate effect of the others in each level.
        within = {part.variable: part.level for part in parts if not part.is_reduced}
        within = within if len(within) < len(row.parts) else {}
        levels = (self.format_level(p.variable, p.level) for p in parts if p.variable not in within)
        texts = _TIMES.join(levels), within and f"at {self._format_conditions(within)}"
        return " ".join(text for text in texts if text)

    def _format_conditions(self, conditions: Mapping[str, str]) -> str:
        return ", ".join(
            f"{self.format_variable(name)} = {self.format_level(name, level)}"
            for name, level in conditions.items()
        )

    def _get_units(self, part: ColumnPart) -> float | None:
        is_factor = self._spec.fixed.variables[part.variable].vector.levels
        return None if is_factor else self._look_up(self._scales, part.variable)

    def compute_multiplier(self, row: TableRow) -> float:
        """Compute the factor that converts the row's coefficient to the requested units."""
        variables = self._spec.fixed.variables
        bases = (p.variable for p in row.parts if variables[p.variable].vector.names)
        slope = prod(compute_basis_slope(self._design, label) for label in bases)
        return slope * prod(self._get_units(part) or 1.0 for part in row.parts)


def _list_items(name: str, value: Any, example: str) -> list[tuple[Any, Any]]:
    if not isinstance(value, Mapping | None):
        raise CmcError(f"{name} must be a dict, such as {{'age': {example}}}, not {value!r}")
    return list(value.items()) if value else []
