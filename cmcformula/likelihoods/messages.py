"""The names of a model class in messages and printed calls."""

from dataclasses import fields
from typing import TYPE_CHECKING, NoReturn

from cmcformula.errors import CmcError

if TYPE_CHECKING:
    from cmcformula.likelihoods.interfaces.prediction_model import PredictionModel
    from cmcformula.likelihoods.likelihood import Likelihood


def describe_model(model: Likelihood | PredictionModel) -> str:
    """Return a noun phrase such as "an ordinal model"."""
    return f"a{'n' * (model.name[0] in 'aeiou')} {model.name} model"


def raise_unsupported(
    model: Likelihood | PredictionModel, feature: str, remedy: str = ""
) -> NoReturn:
    raise CmcError(
        f"{feature} is not defined for {describe_model(model)}{remedy and '; ' + remedy}"
    )


def format_family(likelihood: Likelihood) -> str:
    """Return the model class with its options, as the value of family= in a printed call."""
    has_options = len(fields(likelihood)) > 1
    return likelihood.wording.family or (repr(likelihood) if has_options else likelihood.name)
