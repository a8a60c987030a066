"""Clustered rows with a response for each class of model."""

import numpy as np
import pandas as pd


def build_every_class_data():
    rng = np.random.default_rng(5)
    a, b, c, noise = rng.normal(size=(4, 150))
    group, f = np.arange(150) // 5, rng.choice(list("pqr"), 150)
    eta = 0.6 * a + 0.2 * b + 0.3 * (f == "q") + 0.7 * rng.normal(size=30)[group]
    columns = {"a": a, "b": b, "c": c + 2 * b, "f": f, "group": group, "half": group % 2}
    return pd.DataFrame(columns).assign(
        y=eta + noise,
        count=rng.poisson(np.exp(eta + noise / 2)),
        time=rng.exponential(np.exp(-eta)),
        event=(eta + noise > 0).astype(int),
        grade=pd.cut(eta + rng.logistic(size=150), [-99, -1, 1, 99], labels=["lo", "mid", "hi"]),
    )
