"""The phrases that describe a model class in summaries, plots and the methods paragraph."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Wording:
    """The defaults suit any model that is fitted and compared by maximum likelihood."""

    model: str  # the model description that completes "We modelled y by ..."
    family: str = ""  # the value of family= in a printed call; by default, the name or repr
    implied_family: str = ""  # replaces the caller's family= in the call of a selection
    function: str = "glm"  # the name of the function that fits a single model
    unit: str = "observation"  # the unit label of `nobs`
    best: str = "the highest likelihood"  # completes "the model with ... at each size"
    best_models: str = "Maximum likelihood set"
    statistic: str = "likelihood ratio statistic against the full model"
    statistic_heading: str = "LR"
    statistic_axis: str = "Likelihood ratio against the full model"
    criterion_prefix: str = ""  # the prefix of criterion labels, such as "Q" in QAIC
    ratio: str = ""  # the name of exp(coefficient), if it is a ratio
    sentences: tuple[str, ...] = ()  # additional sentences for the methods paragraph
