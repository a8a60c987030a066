"""Cox and conditional logistic losses that enumerate every risk set and every subset of cases."""

from itertools import combinations

import numpy as np


def _build_choice_loss(contrasts, shifts, weights):
    """Return the -loglik function and a start. `contrasts`: alternatives' rows minus the chosen."""
    group = np.repeat(np.arange(len(contrasts)), [len(block) for block in contrasts])
    first = np.flatnonzero(np.diff(group, prepend=-1))
    contrasts, shifts, weights = (
        np.vstack(contrasts),
        np.concatenate(shifts),
        np.array(weights, dtype=float),
    )

    def evaluate_loss(coef):
        eta = contrasts @ coef + shifts
        log_normalizer = np.logaddexp.reduceat(eta, first)
        probability = np.exp(eta - log_normalizer[group])
        mean = np.add.reduceat(probability[:, None] * contrasts, first)
        factor = np.sqrt(probability * weights[group])[:, None] * (contrasts - mean[group])
        return weights @ log_normalizer, weights @ mean, factor.T @ factor

    return evaluate_loss, np.zeros(contrasts.shape[1])


def iter_risk_sets(rows):
    """Yield the at-risk mask and the event mask for each event time of each stratum."""
    start, stop, status, stratum = (rows[name].to_numpy() for name in ("t0", "t1", "y", "s"))
    for label, time in sorted(set(zip(stratum[status == 1], stop[status == 1], strict=True))):
        at_risk = (stratum == label) & (start < time) & (time <= stop)
        yield at_risk, at_risk & (stop == time) & (status == 1)


def build_cox_loss(x, rows, ties):
    w, offset, contrasts, shifts, weights = rows["w"].to_numpy(), rows["o"].to_numpy(), [], [], []
    for at_risk, is_event in iter_risk_sets(rows):
        count, base = is_event.sum(), x[is_event.argmax()]
        centre = np.average(x[is_event] - base, axis=0, weights=w[is_event])
        for tie_index in range(count):
            risk_weights = w * (1 - is_event * tie_index / count * (ties == "efron"))
            contrasts.append(x[at_risk] - base - centre)
            shift = (
                np.log(risk_weights) + offset - np.average(offset[is_event], weights=w[is_event])
            )
            shifts.append(shift[at_risk])
            weights.append(w[is_event].mean())
    return _build_choice_loss(contrasts, shifts, weights)


def iter_matched_sets(rows):
    """Yield the row mask and the case mask of each set that has both cases and controls."""
    for label in rows["s"].unique():
        members = (rows["s"] == label).to_numpy()
        if 0 < (cases := members & (rows["y"] == 1).to_numpy()).sum() < members.sum():
            yield members, cases


def build_clogit_loss(x, rows):
    columns, contrasts, weights = np.c_[x, rows["o"]], [], []
    for members, cases in iter_matched_sets(rows):
        case_sets = np.array(list(combinations(range(members.sum()), cases.sum())))
        signs = np.eye(members.sum())[case_sets].sum(axis=1) - cases[members]
        contrasts.append(signs @ (columns[members] - columns[cases.argmax()]))
        weights.append(rows["w"].to_numpy()[cases][0])
    return _build_choice_loss(
        [g[:, :-1] for g in contrasts], [g[:, -1] for g in contrasts], weights
    )


def draw_response(rng, family, x):
    """Return the status y and stratum s, and for a Cox model the start t0 and stop t1."""
    n, slopes = len(x), rng.normal(size=x.shape[1]) * (rng.random(x.shape[1]) < 0.6)
    eta = (x @ slopes * rng.choice([0.2, 0.6, 1.5, 10])).clip(-200, 200)
    if family == "clogit":
        sets = np.sort(rng.permutation(n) // rng.choice([2, 3, 5, 8]))
        noisy = eta + rng.logistic(size=n)
        one_case = np.array([noisy[i] == noisy[sets == sets[i]].max() for i in range(n)])
        y = one_case if rng.random() < 0.4 else noisy > np.quantile(noisy, rng.uniform(0.3, 0.8))
        return {"y": np.r_[1, 0, y[2:]], "s": sets}
    ranks = (rng.gumbel(size=n) + eta).argsort()[::-1].argsort()
    stop = 1.0 + ranks // rng.choice([1, 1, 3, 10])
    start = np.floor(stop * rng.random(n)) * (rng.random(n) < rng.choice([0, 0, 0.7]))
    y = np.r_[1, rng.random(n - 1) < rng.choice([0.2, 0.6, 1])]
    return {"t0": start, "t1": stop, "y": y, "s": rng.integers(rng.choice([1, 1, 2, 5]), size=n)}
