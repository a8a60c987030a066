"""The base class of `Inference`, `Diagnostics` and `SummaryFormatter`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cmcformula.likelihoods.fitted import Fitted


class Component[M: Fitted = Any]:
    """A view of one fitted `model`. Its cached properties have the lifetime of the model."""

    # The model stores the instance dictionary but not the component. A reference cycle would
    # retain each model matrix until the next garbage collection.
    __slots__ = ("__dict__", "model")

    def __init__(self, model: M) -> None:
        self.model, self.__dict__ = model, model._component_caches.setdefault(type(self), {})
