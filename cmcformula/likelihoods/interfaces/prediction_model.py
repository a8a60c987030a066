"""The interface between a model class and prediction, including saved models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from cmcformula.formula import Design, DesignSpec, NewData
from cmcformula.json_values import JsonObject
from cmcformula.likelihoods.estimate import Ensemble, Parameters
from cmcformula.likelihoods.messages import raise_unsupported
from cmcformula.numerics.averaging import average_arrays
from cmcformula.numerics.linalg import Floats

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted

type Prediction = pd.Series | pd.DataFrame
type Extras = Mapping[str, Any]


class RedactedModel(NamedTuple):
    """The parts of a model that may be saved; `withheld` has the tags of the omissions."""

    spec: DesignSpec
    extras: Extras
    column_means: Floats
    withheld: list[str]


@dataclass(frozen=True)
class PredictionModel:
    """Computes predictions from `Parameters`. It stores no rows, so a saved model can use it.

    The defaults predict the linear predictor. Return a subclass from
    `Likelihood.make_prediction_model`. Only the built-in model classes can be saved.
    """

    #: The values of predict's type=, with the default first.
    types: ClassVar[tuple[str, ...]] = ("link", "terms")
    #: The values of type= that a model average supports.
    averaged_types: ClassVar[tuple[str, ...]] = ("link",)
    #: Whether the default type supports se_fit=True.
    has_standard_errors: ClassVar[bool] = True

    #: The name of the likelihood, for error messages.
    name: str

    def predict(self, parameters: Parameters, rows: NewData, kind: str, se_fit: bool) -> Prediction:
        """Predict `kind`, which is one of `types` other than "terms", with index `rows.index`.

        Further keyword parameters of an override become options of `Fit.predict`.
        """
        fit = parameters.compute_linear_predictor(rows.values) + rows.offset
        errors = parameters.compute_std_errors(rows.values) if se_fit else None
        return build_prediction(fit, errors, rows.index)

    def average_predictions(
        self, models: Ensemble, weights: Floats, rows: NewData, kind: str, **options: Any
    ) -> Prediction:
        """Compute the weighted mean of the predictions of `kind`, one of `averaged_types`."""
        predictions = (self.predict(model, rows, kind, False, **options) for model in models)
        return reduce(add, map(mul, predictions, weights.tolist(), strict=True))

    def list_required_inputs(self, kind: str, options: Mapping[str, Any]) -> tuple[str, ...]:
        """Return which of "strata", "random" and "response" `predict` reads from new rows."""
        return "strata", "random"

    def compute_coding_extras(self, obs: Any, x: Floats) -> Extras:
        """Compute the `Parameters.extras` that depend only on the coding of `x`, such as means.

        A model average takes them from the full model, in whose coding it predicts.
        """
        return {}

    def pool_extras(self, imputations: Sequence[Parameters]) -> Extras:
        """Return the extras of the pooled coefficients; by default, the mean of each number."""
        return self._average_values([parameters.extras for parameters in imputations])

    def _average_values(self, values: Sequence[Any]) -> Any:
        first = values[0]
        if isinstance(first, Mapping):
            return {key: self._average_values([each[key] for each in values]) for key in first}
        if isinstance(first, list | tuple):
            return list(map(self._average_values, zip(*values, strict=True)))
        if np.asarray(first).dtype.kind == "f":
            return average_arrays(values)
        if not all(np.array_equal(first, each) for each in values):
            raise_unsupported(self, "pooled prediction", "override PredictionModel.pool_extras")
        return first

    def get_term_centre(self, parameters: Parameters, means: Floats) -> Floats:
        """Return the origin of type="terms", given the `means` of the fitted columns."""
        return means

    def get_event_label(self, design: Design) -> str | None:
        """Return the event whose probability is modelled, unless the response label names it."""
        return None

    # Saving

    def to_dict(self, extras: Extras) -> JsonObject:
        """Serialize the options and `extras`. The keys are part of the file format."""
        raise_unsupported(self, "save", "use pickle")

    @classmethod
    def from_dict(
        cls, stored: JsonObject, spec: DesignSpec, parameters: Parameters
    ) -> tuple[Self, Extras]:
        """Validate the result of `to_dict`, and return the model and its extras."""
        raise NotImplementedError

    @property
    def has_trial_weights(self) -> bool:
        """Whether the prior weights are binomial trials, which disclosure control counts."""
        return False

    def count_outcomes(self, model: Fitted, case_counts: Floats) -> Floats | None:
        """Count the cases of each outcome that must not be rare; None for a numeric response."""
        return None

    def redact(self, model: Fitted, saved: RedactedModel) -> RedactedModel:
        """Return `saved` without the class-specific values that would disclose rows."""
        return saved


def build_prediction(fit: Floats, errors: Floats | None, index: pd.Index) -> Prediction:
    """Return one value per row, with any standard `errors`, as `Fit.predict` does."""
    if errors is None:
        return pd.Series(fit, index, name="fit")
    return pd.DataFrame({"fit": fit, "se_fit": np.where(np.isnan(fit), np.nan, errors)}, index)
