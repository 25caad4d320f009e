"""A loaded model: a task and a backend, with the prediction methods of the public API."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, cast, overload

from clozekit.data.columns import ColumnSelection
from clozekit.data.input_rows import InputRow, InputRowReader
from clozekit.errors import ClozekitError
from clozekit.inference.explanation import ATTRIBUTION_KEYS, explain_records
from clozekit.inference.predictor import Backend, predict_records
from clozekit.inference.prompts import apply_prompt_options
from clozekit.schemas import results
from clozekit.schemas.manifest import Manifest
from clozekit.schemas.option_groups import PromptOptions
from clozekit.schemas.options import LoadOptions
from clozekit.schemas.parsing import parse_options
from clozekit.schemas.records import Record
from clozekit.tasks.base import Prediction, Task
from clozekit.text.label_names import convert_label_names
from clozekit.tokens.tokenizer import Tokenizer


class PromptArguments(TypedDict, total=False):
    prompt: str | None
    prompt_name: str | None


@dataclass(eq=False, repr=False)
class LoadedModel:
    name: str  # the path or Hub name that it was loaded from
    task: Task
    backend: Backend
    manifest: Manifest
    columns: dict[str, str]  # the training data's column names, by role
    explains: bool = False  # whether predictions have attributions

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return self.task.tokenizer

    @property
    def labels(self) -> list[results.Label]:
        """The classes, relations, word tags or entity types that the model predicts. Other tasks have none."""
        return convert_label_names(self.task.known_labels, self.task.spec.label_type)

    @property
    def output_fields(self) -> list[str]:
        """The keys that a prediction may have, in order."""
        return [*self.task.output_fields, *(ATTRIBUTION_KEYS if self.explains else ())]

    @overload
    def predict(
        self,
        inputs: str | Mapping[str, Any],
        top_k: int | None = None,
        *,
        explain: bool | None = None,
        **prompt_options: Unpack[PromptArguments],
    ) -> results.Prediction: ...
    @overload
    def predict(
        self,
        inputs: Iterable[Any] | Path,
        top_k: int | None = None,
        *,
        explain: bool | None = None,
        **prompt_options: Unpack[PromptArguments],
    ) -> list[results.Prediction]: ...
    def predict(
        self,
        inputs: Any,
        top_k: int | None = None,
        *,
        explain: bool | None = None,
        **prompt_options: Unpack[PromptArguments],
    ) -> results.Prediction | list[results.Prediction]:
        """Return the prediction for one text or row, or a list of them for a list, DataFrame, Dataset or `Path`.

        With `top_k`, each predicted class, answer or mask has that many `candidates`. For similarity and embeddings,
        `prompt` or `prompt_name` replaces the model's default prompt. With `explain`, a class or score has each
        word's `attributions`.
        """
        if isinstance(inputs, str | Mapping):
            predictions = self.predict([inputs], top_k, explain=explain, **prompt_options)
            # A parsed SQuAD file is one mapping with many rows.
            return predictions[0] if len(predictions) == 1 else predictions
        predictions = []
        for prediction in self.stream(inputs, top_k, explain=explain, **prompt_options):
            if "error" in prediction:
                raise ClozekitError(prediction["error"])
            predictions.append(prediction)
        return predictions

    def stream(
        self,
        inputs: Iterable[Any] | Path,
        top_k: int | None = None,
        *,
        explain: bool | None = None,
        **prompt_options: Unpack[PromptArguments],
    ) -> Iterator[results.Prediction]:
        """Yield the predictions in input order, in constant memory. An invalid row yields `{"error": ...}`."""
        model = self.with_top_k(top_k).with_explain(explain).with_prompt(**prompt_options)
        source = [inputs] if isinstance(inputs, str) else inputs
        for block in self.build_reader().iter_blocks(source, strings_are_texts=True):
            yield from cast(list[results.Prediction], model.predict_rows(block))

    def with_top_k(self, top_k: int | None) -> Self:
        if top_k is None:
            return self
        top_k = parse_options(LoadOptions, {"model": self.name, "top_k": top_k}).top_k
        return replace(self, task=replace(self.task, top_k=top_k))

    def with_explain(self, explain: bool | None) -> Self:
        if explain in (None, self.explains):
            return self
        explains = bool(parse_options(LoadOptions, {"model": self.name, "explain": explain}).explain)
        if explains and not self.task.is_explainable:
            raise ClozekitError(
                f"--explain is for a model that predicts a class or a score, and the task is {self.task.spec.task}. "
                "Omit it."
            )
        return replace(self, explains=explains)

    def with_prompt(self, **prompt_options: Unpack[PromptArguments]) -> Self:
        if all(value is None for value in prompt_options.values()):
            return self
        spec = apply_prompt_options(self.task.spec, parse_options(PromptOptions, prompt_options))
        return replace(self, task=replace(self.task, spec=spec))

    def build_reader(
        self, column_names: Mapping[str, str] | None = None, use_default_names: bool = False, **reader_options: Any
    ) -> InputRowReader:
        """Build a reader of unlabelled rows. `use_default_names` ignores the training data's column names."""
        columns = self.columns
        if use_default_names:
            columns = {role: role for role in columns.keys() & {"text", "text2"}}
        selection = ColumnSelection(column_names or {}, columns, labelled=False)
        return InputRowReader(self.task.input_record_schema, selection, **reader_options)

    def predict_rows(self, rows: Sequence[InputRow]) -> list[Prediction]:
        """Return each row's id with its prediction or its error."""
        records = [row.record for row in rows if isinstance(row.record, Record)]
        predictions = iter((explain_records if self.explains else predict_records)(self.backend, self.task, records))
        return [_build_output(row, next(predictions) if isinstance(row.record, Record) else row.record) for row in rows]


def _build_output(row: InputRow, result: Prediction | ClozekitError) -> Prediction:
    if isinstance(result, ClozekitError):
        match = re.search(r", line (\d+)$", row.location)
        return row.id | {"error": str(result)} | ({"line": int(match[1])} if match else {})
    return row.id | result
