"""The results of a multinomial fit, with multinom's printouts."""

from collections.abc import Iterator

from cmcformula.likelihoods.categorical.results import (
    CategoricalDiagnostics,
    CategoricalFormatter,
    CategoricalInference,
)
from cmcformula.likelihoods.fitted import Components, Fitted
from cmcformula.numerics.linalg import Floats
from cmcformula.report.document import WIDTH, Block, Paragraph, Table
from cmcformula.report.formatting.numbers import format_numbers


class MultinomialInference(CategoricalInference):
    _anova_title = "Multinomial Models"

    def _get_anova_df(self, model: Fitted) -> float:
        return model.obs.n * (len(model.obs.levels) - 1) - model.estimate.rank


class MultinomialFormatter(CategoricalFormatter):
    def _format_by_level(self, values: Floats, title: str) -> Iterator[Block]:
        """Yield tables of at most WIDTH characters, with a row for each non-baseline level."""
        (baseline, *levels), names = self.model.obs.levels, self.model.matrix.names
        if not names:
            yield Paragraph("No coefficients")
        title += f" (baseline: {baseline})" * (title == "Coefficients")
        columns = [["", *levels]]
        for index, cells in enumerate(values.reshape(len(levels), -1).T):
            columns.append([names[index], *format_numbers(cells)])
            next_width = max(map(len, names[index + 1 : index + 2]), default=WIDTH)
            if sum(1 + max(map(len, column)) for column in columns) + max(next_width, 13) > WIDTH:
                header, *rows = zip(*columns, strict=True)
                yield Table(header, rows, "l" + "r" * (len(header) - 1), title, gap=1)
                columns, title = columns[:1], ""

    def format_selected_model(self, title: str) -> list[Block]:
        baseline = Paragraph(f"Each coefficient is a log odds against {self.model.obs.levels[0]}.")
        return [self.format_coefficients(title), baseline]

    def format_summary(self) -> list[Block]:
        blocks = list(self._format_by_level(self.model.estimate.coef, "Coefficients"))
        if self.model.layout.names:
            blocks += self._format_by_level(self.model.inference.std_errors, "Std. Errors")
        return self._frame_blocks(*blocks)

    def format_brief(self) -> list[Block]:
        return self._frame_blocks(*self._format_by_level(self.model.estimate.coef, "Coefficients"))


class MultinomialFitted(Fitted):
    components = Components(MultinomialInference, CategoricalDiagnostics, MultinomialFormatter)
