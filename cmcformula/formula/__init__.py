"""Builds a design from R formula text and a data frame."""

from cmcformula.formula.coding.encoding import BlockMatrix, ColumnBlock, ModelMatrix
from cmcformula.formula.design.builder import build_design
from cmcformula.formula.design.groups import Groups, RandomTerm
from cmcformula.formula.design.imputed import ImputedDesign
from cmcformula.formula.design.model_design import Design
from cmcformula.formula.design.serialization import (
    deserialize_spec,
    find_calls_storing_data,
    serialize_spec,
)
from cmcformula.formula.design.spec import DesignSpec, NewData
from cmcformula.formula.parsing.terms import Term

__all__ = [
    "BlockMatrix",
    "ColumnBlock",
    "Design",
    "DesignSpec",
    "Groups",
    "ImputedDesign",
    "ModelMatrix",
    "NewData",
    "RandomTerm",
    "Term",
    "build_design",
    "deserialize_spec",
    "find_calls_storing_data",
    "serialize_spec",
]
