"""The likelihood registry: lookup by family= and by a saved model's class tag."""

import numpy as np
import pandas as pd
import pytest

from cmcformula import CmcError, glm
from cmcformula.formula import build_design
from cmcformula.likelihoods import registry
from cmcformula.likelihoods.glm.families.parsing import resolve_family
from cmcformula.likelihoods.glm.likelihood import GLM

INDEX = np.arange(24)
DATA = pd.DataFrame({"x": np.sin(INDEX), "y": INDEX % 2, "t": INDEX + 1.0, "g": INDEX // 4})


@pytest.mark.parametrize("step", [1, -1], ids=["forward", "reversed"])
@pytest.mark.parametrize(
    ("family", "formula", "expected"),
    [
        ("gaussian", "t ~ x", "LeastSquares"),
        ("gaussian(link='log')", "t ~ x", "GLM"),
        ("negative_binomial", "t ~ x", "NegativeBinomial"),
        ("negative.binomial(2)", "t ~ x", "GLM"),
        ("gaussian", "t ~ x + (1 | g)", "Mixed"),
        ("poisson", "t ~ x + (1 | g)", "Mixed"),
        ("gaussian", "Surv(t, y) ~ x", "Cox"),
        (" CoxPH ", "Surv(t, y) ~ x", "Cox"),
        ("conditional_logistic", "y ~ x + strata(g)", "Clogit"),
        ("ordinal", "g ~ x", "Ordinal"),
        ("multinomial", "g ~ x", "Multinomial"),
    ],
)
def test_lookup_is_independent_of_table_order(family, formula, expected, step, monkeypatch):
    monkeypatch.setattr(registry, "_MODEL_CLASSES", registry._MODEL_CLASSES[::step])
    likelihood = registry.resolve_likelihood(family, build_design(formula, DATA))
    assert type(likelihood).__name__ == expected


@pytest.mark.parametrize("family", ["Gaussian", "normal", "poisson"])
def test_survival_response_replaces_only_the_default_family(family):
    with pytest.raises(CmcError, match="Surv"):
        glm("Surv(t, y) ~ x", DATA, family)


def test_save_rejects_a_subclass_of_a_built_in_class(tmp_path):
    class UserDefinedGlm(GLM):
        pass

    fit = glm("t ~ x", DATA, UserDefinedGlm(resolve_family("gaussian")))
    with pytest.raises(CmcError, match="use pickle"):
        fit.save(tmp_path / "model.json", data_values=True)
    assert not any(tmp_path.iterdir())
