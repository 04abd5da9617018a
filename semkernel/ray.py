"""The classifier as a stage of a Ray Data pipeline."""

import os
from typing import Any

from semkernel._utils import extras

extras.require("ray", "Ray Data")

import pyarrow as pa

from semkernel.classifier.core import Classifier
from semkernel.classifier.saved import Saved
from semkernel.engine.predictions import result_columns
from semkernel.engine.records import Layout
from semkernel.files.parquet import as_arrays


class ClassifierStage:
    """For `Dataset.map_batches`: each worker loads a classifier once, and adds its columns.

    Args:
        model, labels: as for `Classifier`.
        saved: in their place, a file that `Classifier.save` wrote.
        text_column: the column that holds the texts, unless `columns` or the template names others.
        options: go to `Classifier`, or to `Classifier.load`.

    Raises:
        ValueError: as `Classifier` and `Classifier.load` do.

    Examples:
        >>> from semkernel.ray import ClassifierStage
        >>> stage = ClassifierStage("google/flan-t5-small", ["positive", "negative"])
        >>> list(stage({"text": ["A wonderful film."]}))[:4]
        ['text', 'prediction', 'confidence', 'label_mass']
    """

    def __init__(
        self,
        model: Any = None,
        labels: Any = None,
        *,
        saved: str | os.PathLike[str] | Saved | None = None,
        text_column: str = "text",
        **options: Any,
    ) -> None:
        if saved is None:
            self.classifier = Classifier(model, labels, **options)
        else:
            options |= {} if labels is None else {"labels": labels}
            self.classifier = Classifier.load(saved, model=model, **options)
        self._text_column = text_column

    def __call__(self, batch: Any) -> Any:
        """Classify one batch. Ray calls this.

        Args:
            batch: a dict of columns, a pandas DataFrame or an Arrow table.

        Returns:
            The batch in the same format, with the columns that the command line adds.

        Raises:
            ValueError: it has no column `text_column`.
        """
        is_arrow = isinstance(batch, pa.Table)
        names = batch.column_names if is_arrow else list(batch)
        records = self.classifier.classify(self._texts(batch, names), warn=False).records()
        columns = result_columns(self.classifier.classes_, names)
        added = dict(zip(columns, as_arrays(records, columns.values()), strict=True))
        if is_arrow:
            return pa.table(dict(zip(names, batch.columns, strict=True)) | added)
        added = {name: array.to_numpy(zero_copy_only=False) for name, array in added.items()}
        return batch | added if isinstance(batch, dict) else batch.assign(**added)

    def _texts(self, batch: Any, names: list[str]) -> Any:
        layout = self.classifier.question.layout
        if layout.is_one_text and not set(layout.columns or ()) <= set(names):
            layout = Layout()  # any lone text can stand in for the one that it was fitted on
        wanted = [*layout.named, *layout.if_present, *(layout.columns or ())]
        fields = {name: batch[name] for name in wanted if name in names and name != "text"}
        if layout.has_text and (not layout.columns or "text" in layout.columns):
            if self._text_column not in names:
                raise ValueError(f"no column {self._text_column!r} among {names}; set text_column")
            if not fields:
                return batch[self._text_column]
            fields["text"] = batch[self._text_column]
        if not fields:
            raise ValueError(f"the prompt takes the columns {wanted}, and there are only {names}")
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
