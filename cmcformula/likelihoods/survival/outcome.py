"""Relative risks for effect plots and cross-validation scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from cmcformula.formula import NewData
from cmcformula.likelihoods.binding import take_rows
from cmcformula.likelihoods.estimate import Parameters
from cmcformula.likelihoods.interfaces.outcomes import Band, Outcome
from cmcformula.likelihoods.rows import Mask
from cmcformula.likelihoods.survival.concordance import compute_concordance
from cmcformula.likelihoods.survival.risk_sets import EventRows
from cmcformula.numerics.linalg import Floats


@dataclass(frozen=True)
class RelativeRisk(Outcome):
    is_ratio = True
    quantity = "relative risk"

    obs: EventRows
    likelihood: Any

    def format_label(self, response: str, event: str | None) -> str:
        return f"{self.likelihood.wording.ratio} to a typical row"

    @np.errstate(over="ignore")
    def compute_band(self, parameters: Parameters, rows: NewData, critical_value: float) -> Band:
        contrasts = rows._replace(
            values=rows.values - rows.values[0], offset=rows.offset - rows.offset[0]
        )
        fit, low, high = np.exp(super().compute_band(parameters, contrasts, critical_value))
        return fit, low, high

    @np.errstate(over="ignore", invalid="ignore")
    def predict_held_out(self, parameters: Parameters, x: Floats, scored: Mask) -> Floats:
        """Predict risks relative to the stratum's training mean; if it has none, its full mean."""
        obs, eta = self.obs, parameters.compute_linear_predictor(x)
        is_trained = np.bincount(obs.strata, obs.weights * ~scored) > 0
        weights = obs.weights * ~(scored & is_trained[obs.strata])
        centres = np.bincount(obs.strata, weights * eta) / np.bincount(obs.strata, weights)
        logs = eta - centres[obs.strata] + obs.offset - obs.offset[~scored].mean()
        return np.exp(logs[scored, None])

    def compute_scores(self, predicted: Floats, scored: Mask) -> dict[str, float]:
        if not self.obs.is_event[scored].any():
            return {"concordance": np.nan}
        logs = _compute_finite_log(predicted[scored, 0])
        return {"concordance": float(compute_concordance(self.obs.take(scored), logs, ())[0])}

    def get_calibration_data(
        self, predicted: Floats, scored: Mask
    ) -> tuple[Floats, Floats, Floats]:
        """Return event rates, where exposure is the expected event count at relative risk 1."""
        obs, logs = self.obs.take(scored), _compute_finite_log(predicted[scored, 0])
        expected = take_rows(self.likelihood, scored).compute_expected_events(logs - obs.offset)
        exposure = expected / np.exp(logs)
        exposed = exposure > 0
        rate = obs.y[exposed, -1] / exposure[exposed]
        return np.exp(logs[exposed, None]), rate[:, None], (obs.weights * exposure)[exposed]

    def compute_interval(self, mean: Floats, weight: Floats, error: Floats, z: float) -> Floats:
        """Return the exact Poisson confidence limits of the event rate."""
        events, tail = mean * weight, special.ndtr(-z)
        low = np.nan_to_num(special.gammaincinv(events, tail))
        return np.array([low, special.gammainccinv(events + 1, tail)]) / weight


def _compute_finite_log(risks: Floats) -> Floats:
    """Return log(risks), clipped to be finite where separation makes a risk 0 or infinite."""
    return np.log(risks.clip(1e-300, 1e300))
