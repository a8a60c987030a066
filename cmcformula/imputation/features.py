"""The standardized predictor matrix of the imputation models."""

from collections.abc import Iterable

import numpy as np

from cmcformula.imputation.problem import (
    MAX_INDICATORS,
    FeatureBlock,
    ImputationProblem,
    Sources,
)
from cmcformula.imputation.scaling import compute_centres_and_scales
from cmcformula.likelihoods.rows import Mask
from cmcformula.numerics.linalg import Floats, Ints


class FeatureEncoder:
    """Encodes `rows` as the columns of `initial`: an intercept, the blocks, and the response.

    Columns are centred on the training rows, and scaled unless they are indicators.
    """

    def __init__(
        self, problem: ImputationProblem, rows: Ints, is_training: Mask, sources: Sources
    ) -> None:
        self.rows, self.is_training, self.outcome = rows, is_training, problem.outcome
        slopes = problem.groupings[0].slopes if problem.groupings else ()
        self._blocks: list[FeatureBlock] = [*slopes, *problem.blocks]
        parts = [np.ones((1, len(rows))), *(block.encode(rows, sources) for block in self._blocks)]
        ends = np.cumsum([len(part) for part in parts])
        self._columns = [*map(np.arange, ends[:-1], ends[1:], strict=True)]
        #: The columns that have an effect for each group of the first grouping.
        self.effect_columns = np.arange(ends[len(slopes)])
        for groups in problem.groupings[1:]:
            if len(levels := np.unique(groups.codes[rows])) <= MAX_INDICATORS:
                parts.append(1.0 * (groups.codes[rows] == levels[1:, None]))
        values = np.vstack(parts)
        values[~np.isfinite(values)] = 0
        self._centres, self._scales = compute_centres_and_scales(values[:, is_training])
        self._centres[0], self._scales[0] = 0, 1
        values = (values - self._centres) / self._scales
        response = self._encode_response(values, problem.columns)
        self.response_columns = len(values) + np.arange(len(response))
        self.initial = np.vstack([values, response])

    def _encode_response(self, values: Floats, names: Iterable[str]) -> Floats:
        """Return the response's features, less their regression on the complete columns.

        That changes only the prior, which would otherwise shrink the large coefficients that are
        needed when the complete columns explain most of the response.
        """
        if self.outcome is None:
            return values[:0]
        features, is_training = self.outcome.build_features(self.rows), self.is_training
        centres, scales = compute_centres_and_scales(features[:, is_training])
        features = (features - centres) / scales
        complete = np.delete(values, self.find_dependent_columns(names), axis=0)
        if 3 * len(complete) < is_training.sum():
            slopes = np.linalg.lstsq(complete[:, is_training].T, features[:, is_training].T, 1e-7)
            features -= slopes[0].T @ complete
        return features / np.maximum(features[:, is_training].std(axis=1, keepdims=True), 1e-6)

    def find_dependent_columns(self, names: Iterable[str]) -> Ints:
        names, pairs = set(names), zip(self._blocks, self._columns, strict=True)
        found = [columns for block, columns in pairs if not block.names.isdisjoint(names)]
        return np.concatenate([np.zeros(0, np.intp), *found])

    def encode_rows(self, name: str, indices: Ints, sources: Sources) -> Floats:
        """Encode the columns that depend on `name`, for ``rows[indices]`` in each chain."""
        blocks, shape = [b for b in self._blocks if name in b.names], sources[name].shape
        rows = np.tile(self.rows[indices], shape[0])
        flat = {key: sources[key].ravel() for block in blocks for key in block.names}
        values = np.vstack([block.encode(rows, flat) for block in blocks])
        columns = self.find_dependent_columns([name])
        values = (values - self._centres[columns]) / self._scales[columns]
        values[np.isinf(values)] = np.nan
        return values.reshape(len(columns), *shape).swapaxes(0, 1)
