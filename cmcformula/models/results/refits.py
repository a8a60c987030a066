"""Lazily computed fits of the full and selected models, and their warnings."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress

from cmcformula.criteria import Criterion
from cmcformula.errors import CmcWarning, LostLevelWarning, emit_warning
from cmcformula.formula import Design
from cmcformula.likelihoods.estimate import Estimate
from cmcformula.likelihoods.fitted import Fitted
from cmcformula.likelihoods.fitting import fit_full_model, fit_selection_model
from cmcformula.likelihoods.interfaces.selection_loss import SelectionLoss
from cmcformula.models.results.adjusted import AdjustedInference
from cmcformula.models.results.fit import Fit
from cmcformula.models.results.holdout import Holdout
from cmcformula.models.results.provenance import SelectionProvenance
from cmcformula.selection import Selector
from cmcformula.selection.double_selection import DoubleSelector

type FitWarnings = tuple[CmcWarning, ...]


@dataclass
class FullModel:
    """Caches the full model's estimate, but not its matrix, for the warnings and the criteria."""

    selection_loss: SelectionLoss
    design: Design
    _estimate: Estimate | None = field(default=None, init=False)

    def get_estimate(self) -> Estimate:
        self._estimate = self._estimate or fit_full_model(self.selection_loss, self.design).estimate
        return self._estimate

    def emit_warnings(self, selector: Selector, warnings: FitWarnings) -> FitWarnings:
        """Emit and return `warnings` and those of the full model, fitting it only if necessary."""
        # A saturated model is always aliased and fits perfectly, so it gets no warnings.
        if not selector.is_saturated_by_columns and selector.submodel_fitter.may_need_warnings(
            selector.sizes.rank, lambda: selector.dimensions.scale
        ):
            model = fit_full_model(self.selection_loss, self.design)
            self._estimate, warnings = model.estimate, (*warnings, *model.warnings)
        for warning in warnings:
            emit_warning(str(warning), type(warning))
        return warnings


@dataclass(eq=False, repr=False)
class Refits:
    """Fits of the ML set's models. Each warning category is emitted once per selection."""

    design: Design
    selector: Selector
    holdout: Holdout | None
    full_warnings: FitWarnings
    _warned: set[type] = field(default_factory=set)
    _models: dict[tuple[str, ...], Fitted] = field(default_factory=dict)
    _fits: dict[tuple[tuple[str, ...], SelectionProvenance], Fit] = field(default_factory=dict)
    _adjusted: dict[Hashable, AdjustedInference] = field(default_factory=dict)  # the latest

    def __post_init__(self) -> None:
        # Before the search, these are the user's: `keep`, `treatment` and what they require.
        self.kept_terms = self.selector.space.get_labels(self.selector.space.find_forced_units())

    @cached_property
    def full_model(self) -> Fitted:
        return fit_full_model(self.selector.selection_loss, self.design)

    def _list_treatment_terms(self) -> tuple[str, ...]:
        """Return the treatment's label, with those of any splines that replace it in a model."""
        if not isinstance(selector := self.selector, DoubleSelector):
            return ()
        space, term = selector.space, self.design.find_term(selector.treatment.label)
        curves = {space.term_index[c] for x, c in space.curves if space.term_index[x] == term}
        return tuple(compress(space.names, (t in {term, *curves} for t in space.term_index)))

    def get_model(self, size: int) -> Fitted:
        terms = self._get_terms(size)
        if terms not in self._models:
            design = (self.holdout or self.design).select_terms(terms)
            model = fit_selection_model(self.selector.selection_loss, design, self.kept_terms)
            self._models[terms] = model
            for warning in self.collect_model_warnings(model):
                if type(warning) not in {*self._warned, *map(type, self.full_warnings)}:
                    self._warned.add(type(warning))
                    emit_warning(f"In the selected model: {warning}", type(warning))
        return self._models[terms]

    def get_fit(self, size: int, selection_phrase: str, proven: bool) -> Fit:
        """Return the Fit of the best model of `size`, with its SelectionProvenance."""
        provenance = SelectionProvenance(selection_phrase, proven, self.holdout is not None)
        key = self._get_terms(size), provenance
        if key not in self._fits:
            self._fits[key] = Fit(self.get_model(size), provenance=provenance)
        return self._fits[key]

    def get_adjusted(self, criterion: Criterion, size: int) -> AdjustedInference:
        """Return the inference for the best model of `size`, which `criterion` chooses."""
        # The margins depend on the other sizes' losses, which a resumed search can change.
        key = self.selector.resolve_constant(criterion), size, self.selector.ml_set.loss.tobytes()
        if key not in self._adjusted:
            model, is_adjusted = self.get_model(size), self.holdout is None
            ordinary = [t for t in self._list_treatment_terms() if t in model.layout.term_labels]
            self._adjusted = {
                key: AdjustedInference(self.selector, criterion, size, model, is_adjusted, ordinary)
            }
        return self._adjusted[key]

    def _get_terms(self, size: int) -> tuple[str, ...]:
        return self.selector.space.get_labels(self.selector.search.units[size])

    def collect_model_warnings(self, model: Fitted) -> FitWarnings:
        """Return `model.warnings`, except those implied by the full model's on the same rows."""
        if self.holdout:
            lost_level_notes = model.design.notes[len(self.holdout.design.notes) :]
            return (*map(LostLevelWarning, lost_level_notes), *model.warnings)
        is_unreported = self.selector.is_saturated_by_columns or not model.estimate.converged
        return model.warnings if is_unreported else ()
