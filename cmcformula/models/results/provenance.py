"""The record of the selection that produced a Fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionProvenance:
    """How a model was selected.

    `selection_phrase` completes "This model was selected ...", and is empty for the full model.
    `changed` marks a model derived from the selected one by ``update`` or ``step``.
    `comparison` is the note of a user-specified model, which is not selected.
    """

    selection_phrase: str = ""
    proven: bool = True
    held_out: bool = False
    changed: bool = False
    comparison: str = ""

    def format_notes(self) -> tuple[str, ...]:
        """Format the provenance as notes for the model's summary."""
        if not self.selection_phrase:
            return (self.comparison,) if self.comparison and not self.changed else ()
        subject = "comes from one that was" if self.changed else "was"
        caveat = "" if self.proven else " That choice is not proven best."
        inference = (
            "It is fitted to observations held out of that selection."
            if self.held_out
            else "Tests and intervals do not account for the selection."
        )
        if self.selection_phrase.startswith("by ") and not (self.held_out or self.changed):
            inference += " The selection's tidy() and confint() do."
        return (f"This model {subject} selected {self.selection_phrase}.{caveat} {inference}",)
