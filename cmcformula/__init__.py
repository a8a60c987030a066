"""Exact model selection for R-style formulas."""

from importlib import import_module
from types import ModuleType

from cmcformula.criteria import (
    AIC,
    BIC,
    CMC,
    EBIC,
    HQ,
    RIC,
    AdjR2,
    AICc,
    Bridge,
    Cp,
    Minimax,
    Penalty,
    Structural,
)
from cmcformula.errors import CmcError, CmcWarning
from cmcformula.imputation.frames import impute_data
from cmcformula.kernels.machine_code import precompile
from cmcformula.likelihoods.estimate import Coefficient, Estimate
from cmcformula.likelihoods.fitted import Components, Fitted
from cmcformula.likelihoods.interfaces.diagnostics import Diagnostics
from cmcformula.likelihoods.interfaces.fold_scorer import FoldScorer
from cmcformula.likelihoods.interfaces.formatter import SummaryFormatter
from cmcformula.likelihoods.interfaces.inference import Inference
from cmcformula.likelihoods.interfaces.prediction_model import PredictionModel
from cmcformula.likelihoods.interfaces.selection_loss import LossTraits, SelectionLoss
from cmcformula.likelihoods.interfaces.submodel_fitter import SubmodelFitter
from cmcformula.likelihoods.likelihood import Likelihood
from cmcformula.likelihoods.rows import Rows
from cmcformula.models.entry_points.categorical import multinom, polr
from cmcformula.models.entry_points.cmc import cmc
from cmcformula.models.entry_points.compare import compare_models
from cmcformula.models.entry_points.glm import glm, lm
from cmcformula.models.entry_points.mixed import glmer, lmer
from cmcformula.models.entry_points.step import step
from cmcformula.models.entry_points.survival import clogit, coxph
from cmcformula.models.postestimation.data_scores import DataScores
from cmcformula.models.results.average import Average
from cmcformula.models.results.fit import Fit
from cmcformula.models.results.selection import Selection
from cmcformula.models.results.selection_tables import ConfidenceSet
from cmcformula.models.results.shrunken_model import ShrunkenModel
from cmcformula.models.results.validation import Validation
from cmcformula.models.serialization.saved_model import SavedModel, load
from cmcformula.report.formatting.wording import Wording
from cmcformula.resampling import Bootstrap, CrossValidation, simulate
from cmcformula.version import __version__

__all__ = [
    "AIC",
    "BIC",
    "CMC",
    "EBIC",
    "HQ",
    "RIC",
    "AICc",
    "AdjR2",
    "Average",
    "Bootstrap",
    "Bridge",
    "CmcError",
    "CmcWarning",
    "Coefficient",
    "Components",
    "ConfidenceSet",
    "Cp",
    "CrossValidation",
    "DataScores",
    "Diagnostics",
    "Estimate",
    "Fit",
    "Fitted",
    "FoldScorer",
    "Inference",
    "Likelihood",
    "LossTraits",
    "Minimax",
    "Penalty",
    "PredictionModel",
    "Rows",
    "SavedModel",
    "Selection",
    "SelectionLoss",
    "ShrunkenModel",
    "Structural",
    "SubmodelFitter",
    "SummaryFormatter",
    "Validation",
    "Wording",
    "__version__",
    "clogit",
    "cmc",
    "compare_models",
    "coxph",
    "glm",
    "glmer",
    "impute_data",
    "lm",
    "lmer",
    "load",
    "multinom",
    "polr",
    "precompile",
    "simulate",
    "step",
]


def __getattr__(name: str) -> ModuleType:
    # A lazy import would be resolved by any introspection of the package, such as help().
    if name == "sklearn":
        return import_module("cmcformula.sklearn")
    raise AttributeError(f"module 'cmcformula' has no attribute {name!r}")
