"""Compare the results of `cmc` for a GLM with an independent fit of every admissible model."""

import warnings
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from cmcformula import CmcError, cmc
from oracle.fitter import fit_models, fit_multistart
from oracle.losses import Family
from oracle.problems import describe_seed, draw_problem
from oracle.subsets import Subsets

# 100 times R's convergence tolerance, which bounds the last step and not the remaining error.
TOLERANCE = 1e-6


@dataclass
class CheckResult:
    """`tolerated` lists the permitted differences, such as near-aliasing and local optima."""

    differences: list[str] = field(default_factory=list)
    tolerated: list[str] = field(default_factory=list)
    row_count: int = 0
    unproven_count: int = 0


def check_seed(seed):
    """Check one problem; also `top` if seed % 3 == 0, and a timeout if the kind is "large"."""
    top = 1 + seed % 11 if seed % 3 == 0 else 0
    return check_problem(
        draw_problem(seed), top=top, with_timeout=describe_seed(seed)[0] == "large"
    )


def check_problem(problem, *, top=0, with_timeout=False):
    checker = OracleChecker(problem)
    result = checker.result
    with warnings.catch_warnings(action="ignore"):
        try:
            selection = run_selection(problem, **problem.constraints)
            table = selection.ml_set
            result.row_count, result.unproven_count = len(table), int((~table.proven).sum())
            checker.check_ml_set(table, finished=True)
            if top and np.isfinite(table.lr).all():
                checker.check_top(selection.top(top, "aic"), top, table)
            if with_timeout:
                checker.check_ml_set(
                    run_selection(problem, time_limit=1e-3, **problem.constraints).ml_set
                )
        except CmcError as error:
            # A quasi family's dispersion cannot be estimated if the full model is saturated.
            expected = checker.family.quasi and checker.is_saturated
            (result.tolerated if expected else result.differences).append(f"CmcError: {error}")
    if result.differences and any(map(checker.subsets.is_nearly_aliased, checker.models)):
        result.tolerated += [f"nearly aliased: {text}" for text in result.differences]
        result.differences = []
    return result


def run_selection(problem, terms=None, **options):
    weights = {"var_weights": "w"} if "w" in problem.frame else {}
    formula, options = problem.build_formula(terms), {"criteria": "aic", "n_jobs": 1, **options}
    return cmc(formula, problem.frame, problem.family, progress=False, **weights, **options)


class OracleChecker:
    """Checks the tables of `cmc` against reference fits of one problem's admissible models."""

    def __init__(self, problem):
        self.problem, self.family = problem, Family(problem.family)
        self.subsets = subsets = Subsets(problem)
        self.models, self.result = np.flatnonzero(subsets.admissible), CheckResult()
        self.min_loss, self.required_loss = np.full((2, subsets.full + 1), np.inf)
        fitted = np.union1d(self.models, [subsets.full])
        self.min_loss[fitted], self.required_loss[fitted] = fit_models(subsets, fitted)
        y, weights = subsets.y, subsets.weights
        with np.errstate(all="ignore"):
            null_eta = np.full_like(y, self.family.apply_link(np.average(y, weights=weights)))
            self.null_deviance = 2 * self.family.compute_loss(y, null_eta, 1.0) @ weights
        self.is_saturated = self.min_loss[subsets.full] < self.compute_tolerance(0)

    def compute_tolerance(self, loss):
        return TOLERANCE * (abs(loss) + 0.01 * self.null_deviance)

    def get_losses(self, table):
        return -2 * table.loglik if self.family.estimates_theta else table.deviance

    def check_ml_set(self, table, finished=False):
        subsets, add_difference = self.subsets, self.result.differences.append
        sizes = subsets.size[self.models]
        if finished and (missing := set(sizes.tolist()) - set(table.index)):
            add_difference(f"missing: no row for sizes {sorted(missing)}")
        scale = self._get_lr_scale(table)
        for row, loss in zip(table.itertuples(), self.get_losses(table), strict=True):
            context, candidates = f"size {row.Index}", self.models[sizes == row.Index]
            if not np.isfinite(loss) and not row.proven:
                continue
            if (model := self._validate_row(context, row.terms, row.Index, loss)) is None:
                continue
            if finished and row.n_models != len(candidates):
                add_difference(f"count: {context} has {len(candidates)} models, not {row.n_models}")
            upper_bounds = self.min_loss[candidates] + self.compute_tolerance(
                self.min_loss[candidates]
            )
            if row.proven and self._record_better_models(
                "wrong proof", context, candidates[upper_bounds < loss], loss
            ):
                continue
            if row.proven:
                same_span = [other for other in candidates if subsets.have_same_span(model, other)]
                if (first := min(same_span, key=subsets.get_tie_key)) != model:
                    add_difference(
                        f"tie: {context} has {row.terms}, not {subsets.decode_mask(first)}"
                    )
            if scale and np.isfinite(row.lr):
                lr = row.lr + scale(upper_bounds) - scale(loss)
                self._record_better_models(
                    "lr_bound", context, candidates[lr < row.lr_bound - 1e-9], loss
                )
                full = self.required_loss[subsets.full] + self.compute_tolerance(
                    self.required_loss[subsets.full]
                )
                if row.lr < scale(max(loss - self.compute_tolerance(loss), 0)) - scale(full) - 1e-9:
                    add_difference(
                        f"lr: {context} has {row.lr}, too low if the full model has {full}"
                    )

    def check_top(self, table, n, ml_set):
        subsets, add_difference = self.subsets, self.result.differences.append
        losses = self.get_losses(table).tolist()
        rows = zip(table.terms, table["size"], losses, strict=True)
        listed = [self._validate_row("top", *row) for row in rows]
        if None in listed or not table.proven.all():
            return
        if not len(set(listed)) == len(listed) == min(n, len(self.models)):
            add_difference(f"top: {len(set(listed))} distinct models, with n={n}")
        if scale := self._get_penalty_scale(ml_set):
            others = np.setdiff1d(self.models, listed)
            values = scale(self.min_loss[others] + self.compute_tolerance(self.min_loss[others]))
            last = max(scale(np.array(losses)) + 2 * subsets.size[listed])
            better = others[values + 2 * subsets.size[others] < last]
            self._record_better_models("top", f"the best {n}", better, losses[-1])

    def _validate_row(self, context, terms, size, loss):
        """Return the model's bit mask, or None if inadmissible or not of `size`. Check `loss`."""
        model, add_difference = self.subsets.encode_mask(terms), self.result.differences.append
        if not self.subsets.admissible[model]:
            return add_difference(f"inadmissible: {context} has {terms}")
        if self.subsets.size[model] != size:
            return add_difference(
                f"size: {context} has {terms}, of size {self.subsets.size[model]}"
            )
        if not self.min_loss[model] <= loss + self.compute_tolerance(loss):
            oracle_loss = min(fit_multistart(self.subsets, model), self.min_loss[model])
            if not oracle_loss <= loss + self.compute_tolerance(loss):
                text = f"{context} has {terms} at {loss:.9g}; the oracle {oracle_loss:.9g}"
                if self.family.concave or abs(
                    self._refit_model(model) - loss
                ) > self.compute_tolerance(loss):
                    add_difference(f"unreached: {text}")
                else:
                    self.result.tolerated.append(f"optimum missed by the oracle: {text}")
        return model

    def _refit_model(self, model):
        """Return the package's loss for `model` when it is fitted as the full model."""
        terms = self.subsets.decode_mask(model)
        try:
            table = run_selection(self.problem, terms, keep=terms, max_size=self.subsets.n).ml_set
        except CmcError:
            return np.inf
        return self.get_losses(table).iloc[-1]

    def _record_better_models(self, error_type, context, better, loss):
        """Record the models in `better` that improve on `loss`; return True if one is a failure.

        The package's refit of the single model distinguishes a search error from a fitter error. A
        local optimum that neither this refit nor R's IRLS finds is tolerated.
        """
        for model in better[np.argsort(self.min_loss[better])][:5]:
            terms, min_loss, refit_loss = (
                self.subsets.decode_mask(model),
                self.min_loss[model],
                self._refit_model(model),
            )
            text = (
                f"{context} reports {loss:.9g}; {terms} has {min_loss:.9g}, refit {refit_loss:.9g}"
            )
            is_better = (
                error_type == "wrong proof"
                and refit_loss + self.compute_tolerance(refit_loss) < loss
            )
            if is_better or refit_loss <= min_loss + self.compute_tolerance(min_loss):
                self.result.differences.append(f"{error_type} (search): {text}")
            elif self.required_loss[model] <= min_loss + self.compute_tolerance(min_loss):
                self.result.differences.append(f"{error_type} (fitter): {text}")
            else:
                self.result.tolerated.append(f"local optimum: {text}")
                continue
            return True
        return False

    def _get_lr_scale(self, table):
        """Return a function loss -> lr, up to a constant, or None if it is undefined."""
        if self.family.name in ("Gamma", "inverse.gaussian") and not self.is_saturated:
            return self._get_pearson_scale(table)
        return self._get_penalty_scale(table)

    def _get_pearson_scale(self, table):
        # R's dispersion depends on where its iteration stopped, so it is read from the table.
        deviance_range, lr_range = np.ptp(table.deviance.to_numpy()), np.ptp(table.lr.to_numpy())
        return (
            (lambda loss: loss * lr_range / deviance_range)
            if deviance_range > 1e-3 * self.null_deviance and lr_range > 0
            else None
        )

    def _get_penalty_scale(self, table):
        """Return a function loss -> -2 loglik, up to a constant, or None if it is undefined."""
        name, total = self.family.name, self.subsets.weights.sum()
        if not self.family.quasi and name in ("binomial", "poisson", "negative_binomial"):
            return lambda loss: loss
        if self.is_saturated:
            return None
        if self.family.quasi:
            return self._get_pearson_scale(table)
        if name == "Gamma":
            return lambda loss: 2 * total * _compute_gamma_term(total / loss)
        return lambda loss: (self.subsets.n if name == "gaussian" else total) * np.log(loss)


def _compute_gamma_term(shape):
    return special.gammaln(shape) + shape * (1 - np.log(shape))
