"""Resolves the student's task, config and vocabulary before any training, and then builds its initial network."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clozekit.arrays import FloatArray, IntArray
from clozekit.batching.batch import Batch
from clozekit.batching.windows import get_default_stride
from clozekit.errors import ClozekitError
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import ModelDirectory, open_model_directory
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.heads import build_head_config
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import STATES_HEAD, EncoderConfig
from clozekit.modeling.distillation import add_states_head
from clozekit.modeling.network import Network
from clozekit.modeling.serialization.saving import rescale_outputs
from clozekit.modeling.serialization.tensors import read_tensor_file, write_tensors
from clozekit.modeling.serialization.weights import load_network
from clozekit.modeling.structured_pruning import prune_network
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.modeling.vocabulary import get_word_embedding_matrix, prune_word_embeddings
from clozekit.pipelines.classifier_head import MAX_CLASS_COUNT, has_stored_head
from clozekit.pipelines.distillation.student_shape import Workload, select_student_shape
from clozekit.pipelines.quantization import encode_built_in_records
from clozekit.pipelines.vocabulary_pruning import iter_record_texts, select_vocabulary
from clozekit.reporting.logging_config import suppress_logging
from clozekit.schemas.options import DistillOptions
from clozekit.schemas.records import Record
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import create_directory_atomically
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tokens.pruning import DEFAULT_VOCAB_SIZE
from clozekit.training.distributed import ProcessGroup

log = logging.getLogger(__name__)

_WORKLOAD_SAMPLE_SIZE = 1000
_INITIAL_WEIGHTS_FILE = "student.safetensors"


@dataclass(frozen=True)
class Student:
    source: ModelDirectory  # the teacher, or --student
    task: Task
    config: ModelConfig
    is_derived: bool
    fits_head: bool = False
    original_ids: IntArray | None = None  # by id in the pruned vocabulary

    def with_pruned_vocabulary(self, teacher: LoadedModel, records: Sequence[Record]) -> "Student":
        """Return the student unchanged if its vocabulary is small, or of a type that cannot be pruned."""
        if self.task.tokenizer.vocab_size <= DEFAULT_VOCAB_SIZE:
            return self
        assert isinstance(teacher.backend, TorchBackend)
        try:
            embeddings = self.read_word_embeddings(teacher.backend)
            built_in_records = encode_built_in_records(replace(teacher, task=self.task))
            texts = (text for record in records for text in iter_record_texts(record))
            vocabulary = select_vocabulary(self.task, self.config, texts, built_in_records, embeddings)
        except ClozekitError as error:
            log.info(f"The student keeps its whole vocabulary. {str(error).partition('. ')[0]}.")
            return self
        return replace(self, task=vocabulary.task, config=vocabulary.config, original_ids=vocabulary.original_ids)

    @property
    def encoder_config(self) -> EncoderConfig:
        """The sizes of the encoder, without a pooling layer."""
        return self.config.with_pooled_head(False).build_encoder_config()

    def describe_shape(self) -> str:
        config = self.encoder_config
        return (
            f"{config.num_layers} layer{'s' * (config.num_layers > 1)} of width {config.hidden_size:,}, with "
            f"{config.intermediate_size:,} feed-forward units and {config.vocab_size:,} tokens"
        )

    def read_word_embeddings(self, teacher: TorchBackend) -> FloatArray | None:
        """Return the initial embedding of each token, if the student is derived from a teacher that has them."""
        if not (self.is_derived and hasattr(teacher.network.get_word_embeddings(), "weight")):
            return None
        embeddings = get_word_embedding_matrix(teacher.network)
        return embeddings if self.original_ids is None else embeddings[self.original_ids]

    def load_network(self, dropout: float, seed: int) -> AnyNetwork:
        """Load the lowest layers of the source model. Only `--student` gets new heads."""
        vocabulary_keys = [key for key in self.config.settings if key == "vocab_size" or key.endswith("_token_id")]
        source_vocabulary = {key: self.source.config[key] for key in vocabulary_keys}
        config = self.config.with_settings(**source_vocabulary).with_dropout(dropout)
        network = load_network(
            self.source.path, config, *self.task.heads, new_head_seed=None if self.is_derived else seed
        )
        if self.original_ids is not None:
            prune_word_embeddings(network, self.original_ids, self.config)
        return self._normalize_outputs(network)

    def derive_network(
        self, teacher: TorchBackend, batches: Sequence[Batch], dropout: float, directory: Path, group: ProcessGroup
    ) -> AnyNetwork:
        """Prune the teacher's network on `batches`. All ranks and resumed runs read the stored result."""
        config = self.config.with_dropout(dropout)
        network = Network(
            config.build_encoder_config(), {head: build_head_config(config, head) for head in self.task.heads}
        )
        if STATES_HEAD in batches[0].head_inputs:
            add_states_head(network, teacher.network.config.hidden_size)

        def write_initial_weights() -> None:
            prune_network(teacher, network, config.has_pooled_head, self.original_ids, batches)
            with create_directory_atomically(directory) as temporary_directory:
                write_tensors(network.state_dict(), temporary_directory, _INITIAL_WEIGHTS_FILE)

        group.run_on_main_process(lambda: None if directory.is_dir() else write_initial_weights())
        network.load_state_dict(read_tensor_file(directory / _INITIAL_WEIGHTS_FILE))
        return self._normalize_outputs(network)

    def _normalize_outputs(self, network: AnyNetwork) -> AnyNetwork:
        """Undo the rescaling of the teacher's regression head, which is applied again when the student is saved."""
        if self.is_derived and self.task.output_transform:
            scale, shift = self.task.output_transform
            rescale_outputs(network, self.task.head, 1 / scale, -shift / scale)
        return network


def has_pair_inputs(task: Task, records: Sequence[Record]) -> bool:
    """Return whether one sequence has both texts or arguments of a record. A bi-encoder's has only one."""
    return task.head != EMBEDDING_HEAD and not records[0].is_single_text


def plan_derived_student(
    options: DistillOptions, teacher: ModelDirectory, task: Task, train: Sequence[Record]
) -> Student:
    config = teacher.add_embedding_modules(teacher.config) if task.head == EMBEDDING_HEAD else teacher.config
    with suppress_logging():
        encoded_records = task.encode_records(train[:: -(-len(train) // _WORKLOAD_SAMPLE_SIZE)])
    lengths = np.array([len(example) for encoded in encoded_records for example in encoded.examples])
    pools_tokens = config.has_pooled_head or build_head_config(config, task.head).pools_tokens
    trims_last_layer = not (task.reads_all_tokens or pools_tokens or config.uses_adapter)
    workload = Workload(float(np.average(lengths, weights=lengths)), trims_last_layer, has_pair_inputs(task, train))
    encoder_config = config.with_pooled_head(False).build_encoder_config()
    # An embedding must keep its size.
    shape = select_student_shape(encoder_config, workload, options.speedup, keeps_width=task.head == EMBEDDING_HEAD)
    return Student(teacher, task, config.with_shape(shape), is_derived=True)


def plan_pretrained_student(name: str, teacher: LoadedModel, task: Task) -> Student:
    source = open_model_directory(resolve_model_path(name))
    task = replace(task, optional_tokenizer=source.tokenizer, length_limit=source.length_limit)
    if task.window_builder.max_length > source.length_limit:
        stride = task.spec.stride and min(task.spec.stride, get_default_stride(source.length_limit))
        task = task.with_spec(max_length=source.length_limit, stride=stride)
    config = (
        source.config.with_pooled_head(False)
        .with_head(task.head, task.spec.labels, task.problem_type)
        .with_entity_types(task.linker.spec.types if task.linker else ())
    )
    if task.spec.score_activation:
        config = config.with_score_activation(task.spec.score_activation)
    if task.head == EMBEDDING_HEAD:
        config = source.add_embedding_modules(config)
        _validate_embedding_size(name, config, teacher)
        task = task.with_spec(excludes_prompt=bool(config.embedding_config and config.embedding_config.excludes_prompt))
    has_head = has_stored_head(source.config, config)
    fits_head = task.predicts_classes and len(task.spec.labels) <= MAX_CLASS_COUNT and not has_head
    config = config.with_pooled_head(fits_head or (has_head and source.config.has_pooled_head))
    return Student(source, task, config, is_derived=False, fits_head=fits_head)


def _validate_embedding_size(name: str, config: ModelConfig, teacher: LoadedModel) -> None:
    assert isinstance(teacher.backend, TorchBackend)
    network = teacher.backend.network
    teacher_size = network.head_configs[EMBEDDING_HEAD].get_embedding_size(network.config)
    size = build_head_config(config, EMBEDDING_HEAD).get_embedding_size(config.build_encoder_config())
    if size != teacher_size:
        raise ClozekitError(
            f"--student {name} has embeddings of size {size:,}, and the teacher of size {teacher_size:,}. Choose a "
            "student with the teacher's size, or omit --student."
        )
