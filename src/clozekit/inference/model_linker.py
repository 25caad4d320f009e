"""An entity linker that runs a tagging model."""

import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from clozekit.data.spans import select_outermost
from clozekit.errors import ClozekitError
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import open_model_directory
from clozekit.inference.predictor import predict_encoded_records
from clozekit.linking.linker import Linker
from clozekit.schemas.manifest import LINKER_DIRECTORY, TaskSpec, read_manifest
from clozekit.schemas.option_groups import DeviceOptions, InferenceOptions
from clozekit.schemas.records import Record, Span
from clozekit.schemas.tokens import LinkerSpec
from clozekit.storage.fingerprint import compute_file_digests
from clozekit.storage.model_files import is_exported, list_model_files
from clozekit.tasks.registry import build_task


class ModelLinker(Linker):
    """Loads the model's weights on first use."""

    runs_in_workers = False  # the model already uses every core

    def __init__(
        self, directory: Path, device_options: DeviceOptions, loader: Callable[[InferenceOptions], LoadedModel]
    ) -> None:
        self._directory, self._loader = directory, loader
        self._device_settings = device_options.model_dump(include=set(DeviceOptions.model_fields))
        spec: TaskSpec | None = read_manifest(directory)
        self._task = build_task(spec if spec and spec.task else open_model_directory(directory).get_task_spec())
        if not self._task.predicts_entities:
            raise ClozekitError(
                f"--entities {directory}: this model predicts no entities. Pass a model from `finetune tag`."
            )
        entity_types = sorted(self._task.known_labels)
        super().__init__(
            LinkerSpec(kind="model", types=entity_types), *compute_file_digests(list_model_files(directory))
        )

    def load_model(self, **device_overrides: str) -> LoadedModel:
        settings = self._device_settings | device_overrides
        if is_exported(self._directory):
            settings = {"threads": settings["threads"]}
        return self._loader(InferenceOptions(model=str(self._directory), **settings))

    @cached_property
    def _model(self) -> LoadedModel:
        return self.load_model()

    def find_entities(self, texts: Sequence[str]) -> list[list[Span]]:
        task = self._model.task
        predictions = predict_encoded_records(
            self._model.backend, task, task.encode_records([Record(text) for text in texts])
        )
        return [select_outermost(self._task.get_entities(prediction)) for prediction in predictions]

    def save(self, directory: Path) -> LinkerSpec:
        for path in list_model_files(self._directory):
            destination = directory / LINKER_DIRECTORY / path.relative_to(self._directory)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, destination)
        return self.spec
