"""Batched fits of many models, each an upper bound on the model's minimum deviance.

Every deviance is evaluated at actual coefficients on the original columns, plus a bound on the
rounding error from the linear predictor. A fit that stops early can therefore miss a failure, but
never reports a spuriously better model. The step length doubles while the loss decreases, which
handles separation and outliers. A vanishing log barrier handles optima on the domain boundary.
"""

import copy

import numpy as np
from scipy import special

from oracle.losses import Family

EPS = np.finfo(float).eps
_BATCH_ENTRIES = 150_000
_LOG_THETAS = np.array([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 9, 23.0])


@np.errstate(all="ignore")
def fit_models(subsets, masks):
    """Return two losses per model: the minimum found, and the loss that the package must reach.

    They differ only if the likelihood is not concave. The second is then the loss at which R's IRLS
    converges, or inf. A loss is a deviance, or -2 loglik if theta is estimated.
    """
    family = Family(subsets.problem.family)
    bases, inverse_index = np.unique(subsets.bases[masks], axis=0, return_inverse=True)
    min_loss, required_loss = np.empty((2, len(bases)))
    order = np.argsort(bases.sum(axis=1))
    for chunk in np.array_split(
        order, min(1 + bases.sum() * subsets.n // _BATCH_ENTRIES, len(order))
    ):
        batch = ModelBatch(subsets, family, bases[chunk])
        min_loss[chunk] = required_loss[chunk] = batch.fit(batch.build_null_coef())[0]
        if not family.concave:
            coef, required_loss[chunk] = batch.run_r_irls()
            min_loss[chunk] = np.fmin(min_loss[chunk], batch.run_newton(coef)[0])
    return np.fmin(min_loss, required_loss)[inverse_index], required_loss[inverse_index]


@np.errstate(all="ignore")
def fit_multistart(subsets, mask, starts=150):
    """Return one model's minimum loss over many starts, minus its rounding error bound."""
    family, rng = Family(subsets.problem.family), np.random.default_rng(0)
    starts = 8 if family.concave else starts
    batch = ModelBatch(subsets, family, subsets.bases[[mask] * starts])
    batch.leverage *= 1e4 ** (np.arange(starts)[:, None] % 5)
    centre = batch.build_null_coef()
    # Each starting point is a least-squares fit with `row_weights` concentrated on random rows.
    row_weights = rng.random((starts, subsets.n)) ** rng.choice([1, 4, 16, 64], (starts, 1)) + 1e-9
    target = family.apply_link(family.compute_r_start(batch.y, batch.weights))
    target = np.where(np.isfinite(target), target, batch.null_eta) - batch.offset
    target = target * rng.choice([1, 1, 3, 10, -1], (starts, 1))
    shift = batch.solve_step(row_weights, row_weights * target) - centre
    shift[0] = 0
    for _ in range(40):
        is_invalid = ~np.isfinite(batch.compute_deviance(batch.compute_eta(centre + shift)))
        shift[is_invalid] /= 2
    loss, coef = batch.fit(centre + shift, iterations=500)
    return np.nanmin(loss - 2 * batch.bound_rounding(coef))


class ModelBatch:
    """Stacked models: `x[model, column, row]`, padded with columns of zeros."""

    def __init__(self, subsets, family, bases):
        self.family, self.intercept = family, subsets.problem.intercept
        self.y, self.weights, self.offset = subsets.y, subsets.weights, subsets.offset
        chosen = np.argsort(~bases, axis=1, kind="stable")[:, : max(bases.sum(axis=1).max(), 1)]
        used = np.take_along_axis(bases, chosen, axis=1)
        self.x, self.padding = subsets.columns[chosen] * used[:, :, None], ~used
        column_scales = np.array([np.median(np.abs(c[c != 0])) for c in subsets.columns])
        # Divides each row's minimum weight, so that an outlier does not shorten the step.
        scaled_x = np.abs(self.x) / column_scales[chosen][:, :, None]
        self.leverage = scaled_x.max(axis=1).clip(1) ** 2
        self.theta = np.ones((len(bases), 1))
        mean = np.average(self.y, weights=self.weights)
        self.null_eta = family.apply_link(mean)
        self.loss_scale = self.weights.mean() * mean ** (2 - family.power) if family.power else 1.0
        if family.name == "gaussian":
            self.loss_scale = np.mean(self.weights * (self.y - mean) ** 2)

    def take_models(self, models):
        batch = copy.copy(self)
        for name in ("x", "padding", "leverage", "theta"):
            setattr(batch, name, getattr(self, name)[models])
        return batch

    def compute_eta(self, coef):
        return (coef[:, None] @ self.x)[:, 0] + self.offset

    def compute_deviance(self, eta, models=slice(None)):
        return 2 * self.family.compute_loss(self.y, eta, self.theta[models]) @ self.weights

    def bound_rounding(self, coef):
        error = 2 * EPS * (np.abs(coef)[:, None] @ np.abs(self.x))[:, 0]
        slope, hessian_weights, _ = self.family.compute_derivatives(
            self.y, self.compute_eta(coef), self.theta
        )
        return (2 * np.abs(slope) * error + np.abs(hessian_weights) * error**2) @ self.weights

    def build_null_coef(self):
        coef = np.zeros(self.x.shape[:2])
        coef[:, 0] = self.intercept * (self.null_eta - self.offset.mean())
        return coef

    def compute_whitener(self, weights):
        """Return the inverse of R in the QR decomposition of the weighted columns."""
        r = np.linalg.qr((self.x * np.sqrt(weights)[:, None]).mT, mode="r")
        index = np.arange(r.shape[1])
        diagonal = r[:, index, index]
        r[:, index, index] = np.where(self.padding | (diagonal == 0), 1, diagonal)
        return np.linalg.inv(np.where(np.isfinite(r), r, np.eye(len(index))))

    def solve_step(self, weights, score, hessian_weights=None):
        """Return the Newton step. `hessian_weights` gives the exact Hessian, made definite."""
        inverse = self.compute_whitener(weights)
        step = inverse.mT @ (self.x @ score[:, :, None])
        if hessian_weights is not None:
            whitened = inverse.mT @ self.x
            hessian = np.nan_to_num(
                (whitened * hessian_weights[:, None]) @ whitened.mT, posinf=0, neginf=0
            )
            values, vectors = np.linalg.eigh(hessian)
            step = vectors @ (vectors.mT @ step / np.abs(values).clip(1e-6)[:, :, None])
        return (inverse @ step)[:, :, 0]

    def fit(self, coef, iterations=100):
        """Return the losses and coefficients reached from the starting values `coef`."""
        if not self.family.estimates_theta:
            return self.run_newton(coef, iterations)
        # The likelihood can have local maxima at both large and small theta.
        large_theta, small_theta = (
            self._fit_with_theta(coef, start, iterations) for start in (23.0, -2.0)
        )
        best_coef = np.where(
            (large_theta[0] < small_theta[0])[:, None], large_theta[1], small_theta[1]
        )
        return np.fmin(large_theta[0], small_theta[0]), best_coef

    def run_newton(self, coef, iterations=100):
        coef, boundaries = coef.copy(), self.family.find_boundaries(self.y)
        models = np.flatnonzero(np.isfinite(self.compute_deviance(self.compute_eta(coef))))
        batch = self.take_models(models)
        null_eta = np.full_like(self.y, self.null_eta)
        curvature = self.family.compute_derivatives(self.y, null_eta, 1.0)[2].mean()
        barrier = previous_barrier = np.full(len(models), 0.03 * self.loss_scale * bool(boundaries))
        for _ in range(iterations + 100 * bool(boundaries)):
            if not len(models):
                break
            eta = batch.compute_eta(coef[models])
            slopes = self.family.compute_derivatives(self.y, eta, batch.theta)
            slope, hessian_weights, expected = (self.weights * values for values in slopes)
            weights = (hessian_weights if self.family.concave else expected).clip(0)
            weights += 1e-14 * curvature / batch.leverage
            for rows, side, boundary in boundaries:
                inverse_distance = rows / (side * (eta - boundary))
                slope = slope - side * barrier[:, None] * inverse_distance
                # The barrier's curvature lags a step, so that a step follows the central path.
                barrier_curvature = previous_barrier[:, None] * inverse_distance**2
                weights = weights + barrier_curvature
                hessian_weights = hessian_weights + barrier_curvature
            step = batch.solve_step(
                weights, -slope, None if self.family.concave else hessian_weights
            )
            length, decrease, value = batch._line_search(eta, step, slope, barrier, boundaries)
            step = np.where(length[:, None] > 0, length[:, None] * step, 0)
            coef[models] = (
                batch._take_feasible_step(coef[models], step) if boundaries else coef[models] + step
            )
            reduce_barrier = (decrease <= 2 * barrier) & (barrier > 1e-11 * self.loss_scale)
            is_active = reduce_barrier | (decrease > 1e-12 * (np.abs(value) + 10 * self.loss_scale))
            previous_barrier, barrier = barrier, np.where(reduce_barrier, barrier / 20, barrier)
            is_active |= previous_barrier > 1e-11 * self.loss_scale
            if not is_active.all():
                batch, models = batch.take_models(is_active), models[is_active]
                previous_barrier, barrier = previous_barrier[is_active], barrier[is_active]
        loss = self.compute_deviance(self.compute_eta(coef)) + self.bound_rounding(coef)
        return np.where(np.isnan(loss), np.inf, loss), coef

    def _take_feasible_step(self, coef, step):
        """Return coef + step, shortening steps that rounding puts on the domain boundary."""
        for fraction in (0.9, 0.5, 0.1, 0):
            outside = ~np.isfinite(self.compute_deviance(self.compute_eta(coef + step)))
            if not outside.any():
                break
            step[outside] *= fraction
        return coef + step

    def _line_search(self, eta, step, slope, barrier, boundaries):
        def compute_objective(models, length):
            trial_eta = eta[models] + length[:, None] * eta_step[models]
            value = self.compute_deviance(trial_eta, models) + length * rounding_rate[models]
            for rows, side, boundary in boundaries:
                value -= (
                    2 * barrier[models] * np.log(side * (trial_eta[:, rows] - boundary)).sum(axis=1)
                )
            return np.where(np.isfinite(value), value, np.inf)

        eta_step = (step[:, None] @ self.x)[:, 0]
        # The rounding error is added to the objective, which prevents huge spurious coefficients.
        rounding_rate = (
            4 * EPS * (np.abs(step)[:, None] @ np.abs(self.x) @ np.abs(slope)[:, :, None])[:, 0, 0]
        )
        all_models, length = np.arange(len(eta)), np.ones(len(eta))
        decrease_rate = -2 * (slope * eta_step).sum(axis=1)
        start = compute_objective(all_models, 0 * length)
        value = compute_objective(all_models, length)
        noise = 1e-14 * (np.abs(start) + self.loss_scale)
        models = all_models[start - value > 0.55 * decrease_rate]
        for _ in range(40):
            if not len(models):
                break
            trial = compute_objective(models, 2 * length[models])
            better = trial < value[models] - noise[models]
            models = models[better]
            length[models], value[models] = 2 * length[models], trial[better]
        models = all_models
        for attempt in range(60):
            predicted = length[models] * decrease_rate[models]
            models = models[
                (start[models] - value[models] < 0.05 * predicted) & (predicted > noise[models])
            ]
            if not len(models):
                break
            length[models] /= 2 if attempt < 6 else 8
            value[models] = compute_objective(models, length[models])
        is_improved = value < start
        return length * is_improved, np.where(is_improved, start - value, 0), start

    def run_r_irls(self):
        """Run Fisher scoring with R's start, step halving and limits; inf if not converged."""
        start = self.family.apply_link(self.family.compute_r_start(self.y, self.weights))
        coef, final_loss = np.full(self.x.shape[:2], np.nan), np.full(len(self.x), np.inf)
        models, batch, eta = np.arange(len(self.x)), self, np.tile(start, (len(self.x), 1))
        deviance = self.compute_deviance(eta)
        for _ in range(25):
            slope, _, expected = self.family.compute_derivatives(self.y, eta)
            score = self.weights * (expected * (eta - self.offset) - slope)
            new, old = batch.solve_step(self.weights * expected, score), deviance
            for _ in range(25):
                deviance = batch.compute_deviance(eta := batch.compute_eta(new))
                invalid = ~np.isfinite(deviance) & np.isfinite(coef[models, 0])
                # R lets an inverse Gaussian mean turn negative, and then fails.
                if not invalid.any() or self.family.name == "inverse.gaussian":
                    break
                new[invalid] = (new[invalid] + coef[models[invalid]]) / 2
            coef[models] = new
            done = np.abs(deviance - old) < 1e-8 * (np.abs(deviance) + 0.1)
            final_loss[models[done]] = deviance[done]
            is_active = ~done & np.isfinite(deviance)
            models, batch = models[is_active], batch.take_models(is_active)
            eta, deviance = eta[is_active], deviance[is_active]
            if not len(models):
                break
        return coef, np.nan_to_num(
            final_loss + self.bound_rounding(coef), nan=np.inf, posinf=np.inf
        )

    def _fit_with_theta(self, coef, start, iterations):
        """Alternate between the coefficients and log(theta), for integer y and the log link."""
        coef, loss = coef.copy(), np.full(len(coef), np.inf)
        log_theta, models = np.full(len(coef), start), np.arange(len(coef))
        for iteration in range(iterations):
            batch = self.take_models(models)
            batch.theta = np.exp(log_theta[models, None])
            coef[models] = batch.run_newton(coef[models], iterations)[1]
            eta, point = batch.compute_eta(coef[models]), log_theta[models]
            if iteration == 0:
                point = _LOG_THETAS[
                    self._compute_nb_loss(eta, _LOG_THETAS[:, None] + 0 * point).argmin(axis=0)
                ]
            for _ in range(3):
                below, centre, above = self._compute_nb_loss(
                    eta, point + np.array([[-1e-3], [0], [1e-3]])
                )
                step = 5e-4 * (below - above) / np.abs(below - 2 * centre + above).clip(1e-13)
                trials = (point + np.array([[0], [0.3], [1], [3]]) * step.clip(-2, 2)).clip(-12, 23)
                values = self._compute_nb_loss(eta, trials)
                point, value = np.choose(values.argmin(axis=0), trials), values.min(axis=0)
            value += batch.bound_rounding(coef[models])
            is_active = value < loss[models] - 1e-8
            log_theta[models], loss[models] = point, np.fmin(value, loss[models])
            if not len(models := models[is_active]):
                break
        return loss, coef

    def _compute_nb_loss(self, eta, log_theta):
        """Return the negative binomial -2 loglik, in a form that is stable as theta -> inf."""
        theta, counts = np.exp(log_theta)[..., None], np.arange(self.y.max())
        rising = np.log1p(counts / theta) @ ((self.y > counts[:, None]) @ self.weights)
        rows = (self.y + theta) * np.log1p(np.exp(eta) / theta) - self.y * eta
        return 2 * ((rows + special.gammaln(self.y + 1)) @ self.weights - rising)
