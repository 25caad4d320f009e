"""Resolves the tokenizer, the linker and the train and dev splits of a `pretrain` run."""

import logging
from pathlib import Path
from typing import NamedTuple

from clozekit.batching.corpus_subset import CorpusSubset, hold_out_documents
from clozekit.batching.sentence_pairs import SentencePairPlan
from clozekit.batching.shared_documents import remove_shared_documents
from clozekit.batching.shared_sentences import hold_out_pairs, remove_shared_pairs
from clozekit.errors import ClozekitError, format_flag
from clozekit.inference.linker_loading import PROPER_NOUNS, load_linker
from clozekit.inference.loading import load_stored_linker
from clozekit.inference.model_directory import ModelDirectory
from clozekit.linking.linker import Linker
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.pipelines.corpus_source import CorpusRequirements, CorpusSource, sample_corpus
from clozekit.pipelines.resume_validation import Settings, read_resume_settings
from clozekit.pipelines.training_run import TrainingContext
from clozekit.schemas import option_groups
from clozekit.schemas.manifest import read_manifest
from clozekit.schemas.options import PretrainOptions
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import list_checkpoints
from clozekit.tokens.serialization import load_tokenizer
from clozekit.tokens.token_mapping import has_same_vocabulary
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.training import DEFAULT_VOCAB_SIZE, build_segmentation_rules, select_word_rules, train_tokenizer

log = logging.getLogger(__name__)

_DEFAULT_DEV_FRACTION, _MAX_DEFAULT_DEV_TOKENS = 0.02, 200_000
_MAX_TRANSFER_DEV_TOKENS = 10_000  # evaluating a base-size model on 200,000 takes ten minutes on two cores
_SPLIT_SETTING = "removes_dev_text"


class PretrainingSplits(NamedTuple):
    tokenizer: Tokenizer
    train: CorpusSubset
    dev: CorpusSubset
    next_sentence: bool
    settings: Settings  # must not change when the run resumes


class PretrainingData:
    def __init__(self, options: PretrainOptions, base_model: ModelDirectory | None) -> None:
        self._options = options
        self.source = CorpusSource(options.corpus, options.encoding, options.threads, options.limit, options.pairs)
        self._dev_source = None
        if options.dev:
            self._dev_source = CorpusSource(options.dev, options.encoding, options.threads, None, self.source.has_pairs)
        self._existing_tokenizer = self._load_existing_tokenizer(base_model)
        self.new_tokenizer = None  # set if it replaces the vocabulary of `base_model`
        if base_model and options.tokenizer and self._existing_tokenizer:
            is_new = not has_same_vocabulary(base_model.tokenizer, self._existing_tokenizer)
            self.new_tokenizer = self._existing_tokenizer if is_new else None
        self.linker: Linker | None = None
        if options.entities:
            self.linker = self._load_linker(options.entities)
        elif base_model:
            self.linker = load_stored_linker(base_model, options)
        if self.source.has_entity_tags and not self.linker and options.masking != "entity":
            log.warning("%s has entity tags, which are ignored without the same --entities.", self.source.path)
        # Entity masking requires a linker, even if the model has no entity embeddings.
        needs_masking_linker = options.masking == "entity" and self.source.text_corpus and not self.linker
        self._corpus_linker = self._load_linker(PROPER_NOUNS) if needs_masking_linker else self.linker

    def compute_digests(self) -> list[object]:
        return [
            self.source.compute_digests(),
            self._dev_source and self._dev_source.compute_digests(),
            self._existing_tokenizer and self._existing_tokenizer.digest,
            self.linker and self.linker.spec.digest,
        ]

    def _load_existing_tokenizer(self, base_model: ModelDirectory | None) -> Tokenizer | None:
        """Return the tokenizer of --tokenizer, --model or the prepared corpus, or None if one must be trained."""
        options = self._options
        if self.source.text_corpus and not (options.tokenizer or base_model):
            return None
        overridable = option_groups.SegmentationOptions.model_fields if base_model or options.tokenizer else ()
        if unused := sorted(
            options.model_fields_set & (option_groups.VocabularyOptions.model_fields.keys() - overridable)
        ):
            raise ClozekitError(
                f"{format_flag(unused[0])} configures a new tokenizer, but this run already has one. Omit it."
            )
        if base_model and not options.tokenizer:
            return base_model.tokenizer
        path = resolve_model_path(options.tokenizer, with_weights=False) if options.tokenizer else self.source.path
        return load_tokenizer(path, options)

    def _load_linker(self, name: str) -> Linker:
        options, script = self._options, self.source.script
        rules = self._existing_tokenizer.rules if self._existing_tokenizer else select_word_rules(options, script)
        return load_linker(name, options.encoding, options, build_segmentation_rules(rules, script))

    def load_splits(self, context: TrainingContext, config: ModelConfig, next_sentence: bool) -> PretrainingSplits:
        """Prepare and split the corpus. A default `next_sentence` is disabled if there are too few sentence pairs."""
        options, scratch_directory = self._options, context.scratch_directory
        train_directory, dev_directory = scratch_directory / "train", scratch_directory / "dev"
        tokenizer = context.process_group.run_on_main_process(
            lambda: self._prepare_corpora(config, train_directory, dev_directory)
        )
        train_requirements, dev_requirements = self._build_requirements(tokenizer)
        corpus = CorpusSubset.from_corpus(
            self.source.open_prepared_corpus(train_requirements, train_directory), options.limit
        )
        dev = self._dev_source and CorpusSubset.from_corpus(
            self._dev_source.open_prepared_corpus(dev_requirements, dev_directory)
        )
        if next_sentence and (unsupported_reason := SentencePairPlan.get_unsupported_reason(corpus)):
            if options.next_sentence or len(corpus) < 2:
                raise ClozekitError(
                    f"{options.corpus[0]} does not support next-sentence prediction: {unsupported_reason}. End each "
                    "document with a blank line, use --pairs for lines of two sentences, or pass --no-next-sentence."
                )
            log.info("Next-sentence prediction is disabled, since %s.", unsupported_reason)
            next_sentence = False
        removes_leaks = context.process_group.run_on_main_process(lambda: _should_remove_leaks(scratch_directory))
        min_documents, splits_by_sentence = 1 + next_sentence, removes_leaks and self.source.has_pairs
        train, dev = (corpus, dev) if dev else self._split_corpus(corpus, min_documents, splits_by_sentence)
        if splits_by_sentence:
            train = self._remove_dev_sentences(train, dev, min_documents)
        elif removes_leaks:
            train = _remove_dev_documents(train, dev, min_documents)
        return PretrainingSplits(tokenizer, train, dev, next_sentence, {_SPLIT_SETTING: removes_leaks})

    def _remove_dev_sentences(self, train: CorpusSubset, dev: CorpusSubset, min_documents: int) -> CorpusSubset:
        remaining = remove_shared_pairs(train, dev)
        if removed_count := len(train.lines) - len(remaining.lines):
            summary = f"{removed_count:,} of {len(train.lines):,} training pairs share a sentence with the dev split"
            if len(remaining) < min_documents:
                raise ClozekitError(
                    f"{self._options.corpus[0]}: {summary}, which leaves too few to train on. Pass --dev with pairs "
                    "of other sentences."
                )
            log.info("%s, and are dropped.", summary)
        return remaining

    def _build_requirements(self, tokenizer: Tokenizer) -> tuple[CorpusRequirements, CorpusRequirements]:
        """Return the requirements of the training corpus and of the dev corpus."""
        train_requirements = CorpusRequirements(tokenizer, self._options.masking, self._corpus_linker)
        return train_requirements, CorpusRequirements(tokenizer, linker=self.linker)

    def _prepare_corpora(self, config: ModelConfig, train_directory: Path, dev_directory: Path) -> Tokenizer:
        tokenizer = self._existing_tokenizer or _load_run_tokenizer(train_directory) or self._train_tokenizer(config)
        train_requirements, dev_requirements = self._build_requirements(tokenizer)
        self.source.ensure_prepared(train_requirements, train_directory)
        if self._dev_source:
            self._dev_source.ensure_prepared(dev_requirements, dev_directory)
        return tokenizer

    def _train_tokenizer(self, config: ModelConfig) -> Tokenizer:
        options = self._options
        assert self.source.text_corpus is not None
        if options.portable and not config.architecture.supports_tokenizer_class:
            raise ClozekitError(
                "--portable: transformers supports no word segmenter for --arch modern. Omit --portable: the default "
                "tokenizer runs in transformers for every --arch."
            )
        default_algorithm = "wordpiece" if options.portable else config.architecture.tokenizer_algorithm
        vocab_size = options.vocab_size or config.settings.get("vocab_size")
        # At a small hidden size, a large vocabulary would dominate the parameter count and the training time.
        default_vocab_size = min(DEFAULT_VOCAB_SIZE, max(4000, config[config.shape_keys["width"]] * 125 // 2))
        options = options.model_copy(update={"vocab_size": vocab_size})
        sample = sample_corpus(self.source.text_corpus, options.seed)
        return train_tokenizer(sample, options, default_vocab_size, options.threads, default_algorithm)

    def _split_corpus(
        self, corpus: CorpusSubset, min_documents: int, splits_by_sentence: bool
    ) -> tuple[CorpusSubset, CorpusSubset]:
        options, token_count = self._options, corpus.token_count
        if len(corpus) < 2 * min_documents:
            cause = f"has {len(corpus)} documents, and next-sentence prediction needs two per split"
            raise ClozekitError(
                f"{options.corpus[0]} {'is one document' if len(corpus) == 1 else cause}, so none can be held out. "
                "Pass held-out text with --dev, or end each document with a blank line."
            )
        default_dev_tokens = min(token_count * _DEFAULT_DEV_FRACTION, _MAX_DEFAULT_DEV_TOKENS)
        dev_tokens = token_count * options.dev_fraction if options.dev_fraction else default_dev_tokens
        hold_out = hold_out_pairs if splits_by_sentence else hold_out_documents
        is_capped = self.new_tokenizer and not options.dev_fraction
        target_tokens = min(dev_tokens, _MAX_TRANSFER_DEV_TOKENS) if is_capped else dev_tokens
        train, dev = hold_out(corpus, target_tokens, options.seed, min_documents)
        if dev.token_count > max(10 * dev_tokens, 5000) and not options.dev_fraction:
            raise ClozekitError(
                f"{options.corpus[0]} has {len(corpus):,} documents, and holding out {min_documents} takes "
                f"{dev.token_count / token_count:.0%} of the text. A blank line ends a document: remove unintended "
                "ones, or add more. Alternatively, pass --dev or --dev-fraction."
            )
        return train, dev


def _remove_dev_documents(train: CorpusSubset, dev: CorpusSubset, min_documents: int) -> CorpusSubset:
    """Keep a corpus that consists mostly of dev documents: it has no valid split, and dev selects no weights."""
    remaining = remove_shared_documents(train, dev)
    if len(remaining) == len(train):
        return train
    summary = f"{len(train) - len(remaining):,} of {len(train):,} training documents are also in the dev split"
    if len(remaining) < max(len(train) / 2, min_documents):
        log.warning("%s, so its loss is a training loss. Pass --dev with other text.", summary)
        return train
    log.info("%s, and are dropped.", summary)
    return remaining


def _load_run_tokenizer(train_directory: Path) -> Tokenizer | None:
    """Return the tokenizer that an interrupted run trained. Training it again could assign other ids."""
    checkpoints = list_checkpoints(train_directory.parent)
    directory = next(filter(read_manifest, [train_directory, *checkpoints]), None)
    if checkpoints and not directory:
        raise ClozekitError(
            f"{train_directory} has been deleted, so the run cannot resume with its tokenizer. Choose a new --out."
        )
    return load_tokenizer(directory) if directory else None


def _should_remove_leaks(scratch_directory: Path) -> bool:
    """Return False only for a run that an earlier version started, which must resume with its own split."""
    return not list_checkpoints(scratch_directory) or bool(read_resume_settings(scratch_directory).get(_SPLIT_SETTING))
