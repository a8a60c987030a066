"""Checks that the clusters are adequate for a sandwich covariance."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from cmcformula.likelihoods.interfaces.component import Component
from cmcformula.likelihoods.layout import format_names
from cmcformula.likelihoods.rows import Codes

# The minimum cluster counts, in total and per coefficient, below which robust tests over-reject.
_MIN_CLUSTERS, _MIN_CLUSTERS_PER_COEFFICIENT = 20, 3
# An eigenvalue of a correlation matrix that is less negative than this is rounding error.
_EIGENVALUE_TOLERANCE = 1e-9


def has_few_clusters(cluster_count: int, rank: int) -> bool:
    return cluster_count < max(_MIN_CLUSTERS, _MIN_CLUSTERS_PER_COEFFICIENT * rank)


class ClusterChecks(Component):
    """The checks of a `model` whose inference is a `WaldInference`."""

    @cached_property
    def cluster_effects(self) -> list[int]:
        """The indices of the terms that are fixed effects: most clusters have a coefficient."""
        cluster_counts, effects = self.model.inference.estimator.cluster_counts, set[int]()
        for cluster_count, counts in zip(cluster_counts, self._single_cluster_counts, strict=True):
            effects |= {term for term, count in counts.items() if count > max(cluster_count / 2, 2)}
        return sorted(effects)

    @property
    def nuisance_terms(self) -> list[int]:
        """The indices of the terms that the overall Wald test adjusts for."""
        return sorted({*self.cluster_effects, *self.model.inference.absorbed_terms})

    @cached_property
    def _single_cluster_counts(self) -> list[dict[int, int]]:
        """Per cluster dimension, a map from term index to `_count_single_cluster`, if nonzero."""
        terms = range(len(self.model.design.terms))
        return [
            {term: count for term in terms if (count := self._count_single_cluster(term, codes))}
            for codes in self.model.obs.cluster_codes
        ]

    def _count_single_cluster(self, term: int, codes: Codes) -> int:
        obs, is_used = self.model.obs, self.model.obs.weights > 0
        if term in self.model.inference.absorbed_terms:
            pairs = np.unique((codes * obs.n_levels + obs.level)[is_used])
            return int(np.count_nonzero(np.bincount(pairs % obs.n_levels) == 1))
        _, x, assign = self.model.inference.get_solver_columns()
        codes, x = codes[is_used], x[:, assign == term][is_used]
        masks = list(x.T != 0)
        if np.isin(x, (0, 1)).all() and len(self.model.design.terms[term].variables) == 1:
            masks.append(~x.any(axis=1))  # the baseline level
        return sum(bool(mask.any() and not np.ptp(codes[mask])) for mask in masks)

    def iterate_problems(self) -> Iterator[str]:
        model, estimator = self.model, self.model.inference.estimator
        count, unit = estimator.n_clusters, estimator.unit
        is_effect = np.isin(model.layout.term_indices, self.cluster_effects)
        rank = int(np.count_nonzero(model.is_estimable & ~is_effect))
        if has_few_clusters(count, rank):
            remedy = ", or a random effect" * (
                model.obs.groups is not None and not estimator.is_survey
            )
            yield (
                f"There are only {estimator.format_cluster_counts()} for {rank} "
                f"coefficient{'s' * (rank != 1)}, so robust errors are unstable and biased "
                f"downward. Use fewer terms{remedy}."
            )
        if terms := sorted(set().union(*self._single_cluster_counts) - set(self.cluster_effects)):
            names = format_names(model.layout.term_labels[term] for term in terms)
            yield (
                f"Some levels or columns of {names} occur in only one {unit}, whose residuals "
                "cannot estimate their variance: their robust errors are far too small, and "
                "selection favours them. Merge those levels."
            )
        if model.obs.crossed_clusters is not None and self._is_indefinite():
            yield (
                "The multi-way covariance is not positive semidefinite, so some errors are too "
                "small, and a negative variance gives an error of NaN. A Wald test or selection "
                "whose block of it is not positive definite uses the sum of the one-way "
                "covariances, which is conservative. Use fewer terms, or cluster on one dimension."
            )

    def _is_indefinite(self) -> bool:
        """Return whether the covariance is indefinite outside the `nuisance_terms`."""
        model, nuisance = self.model, self.nuisance_terms
        is_nuisance = np.isin(model.layout.term_indices, nuisance and [-1, *nuisance])
        block = self.model.inference.compute_block(~is_nuisance[model.is_estimable])
        scales = np.sqrt(np.abs(block.diagonal()))
        if not (np.isfinite(block).all() and scales.all()):
            return False
        eigenvalues = np.linalg.eigvalsh(block / np.outer(scales, scales))
        return bool(eigenvalues.min(initial=0) <= -_EIGENVALUE_TOLERANCE)
