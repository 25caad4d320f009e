"""Opens a corpus that is either plain text, which it tokenizes, or a directory that `prepare` wrote."""

import logging
import shutil
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from clozekit.batching.corpus import PreparedCorpus
from clozekit.batching.corpus_preparation import CorpusAnnotations, write_corpus
from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.data.corpus import TextCorpus
from clozekit.errors import ClozekitError
from clozekit.linking.linker import Linker
from clozekit.reporting.progress import track_progress
from clozekit.schemas.manifest import Manifest, read_manifest, validate_run_finished
from clozekit.schemas.option_types import MaskUnit
from clozekit.storage.fingerprint import compute_file_digests
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import write_manifest
from clozekit.text.scripts import detect_script
from clozekit.tokens.sampling import CorpusSample, draw_corpus_sample
from clozekit.tokens.serialization import is_same_tokenizer, load_tokenizer, save_tokenizer
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.training import build_segmentation_rules
from clozekit.tokens.vocabulary_traits import infer_unigram_script

log = logging.getLogger(__name__)

_DECODED_TEXT_LENGTH = 256  # tokens


class CorpusRequirements(NamedTuple):
    """The settings with which a corpus must have been prepared."""

    tokenizer: Tokenizer
    masking: MaskUnit = "token"
    linker: Linker | None = None


class CorpusSource:
    def __init__(
        self,
        names: list[str],
        encoding: str,
        worker_count: int | None,
        limit: int | None = None,
        has_pairs: bool = False,
    ) -> None:
        self._workers = worker_count
        self._manifest, *other_manifests = [_read_corpus_manifest(Path(name).expanduser()) for name in names]
        if other_manifests and (self._manifest or any(other_manifests)):
            raise ClozekitError("A prepared corpus must be the only corpus argument. Pass all text files to prepare.")
        self.path = resolve_model_path(names[0]) if self._manifest else Path(names[0]).expanduser()
        self.text_corpus = None if self._manifest else TextCorpus.from_patterns(names, encoding, limit, has_pairs)
        self.has_pairs = self._manifest.holds_pairs if self._manifest else has_pairs
        self.has_entity_tags = bool(self._manifest and self._manifest.linker)
        if has_pairs and not self.has_pairs:
            raise ClozekitError(f"{self.path} was prepared without --pairs. Prepare it again with that option.")

    def compute_digests(self) -> list[str]:
        return (
            [self._manifest.run]
            if self._manifest
            else compute_file_digests(self.text_corpus.paths if self.text_corpus else ())
        )

    @cached_property
    def script(self) -> str | None:
        """The script of the text, if it requires a word segmenter."""
        if self._manifest:
            return self._manifest.result.get("script")
        assert self.text_corpus
        return detect_script(self.text_corpus.read_preview())

    def sample_texts(self, subset: CorpusSubset, tokenizer: Tokenizer, character_count: int, seed: int) -> list[str]:
        """Return up to `character_count` characters. A prepared corpus has no text, so its `subset` is decoded."""
        if self.text_corpus:
            texts = sample_corpus(self.text_corpus, seed).texts
        else:
            blocks = batched(subset.sample_token_ids(character_count // 4).tolist(), _DECODED_TEXT_LENGTH)
            texts = [tokenizer.subword_model.decode([i for i in ids if i != tokenizer.unknown_id]) for ids in blocks]
        sample = []
        for text in texts:
            sample.append(text[:character_count])
            if (character_count := character_count - len(text)) <= 0:
                break
        return sample

    def write_prepared_corpus(self, requirements: CorpusRequirements, directory: Path) -> Manifest:
        assert self.text_corpus
        tokenizer, masking, linker = requirements
        # `self.script` is detected from the first lines, which may be in another language than the rest.
        rules, script = tokenizer.rules, self.script or infer_unigram_script(tokenizer.subword_model)
        lacks_word_boundaries = bool(script) and (rules.segmenter in ("none", "basic") or rules.split_kanji)
        word_rules = build_segmentation_rules(rules, script) if lacks_word_boundaries and masking != "token" else None
        annotations = CorpusAnnotations(self.has_pairs, linker, word_rules)
        passages = track_progress(self.text_corpus, "tokenizing", "lines")
        counts = write_corpus(passages, tokenizer, annotations, directory, self._workers)
        return Manifest(
            kind="corpus",
            tokenizer=save_tokenizer(tokenizer, directory),
            linker=linker and linker.spec,
            holds_pairs=self.has_pairs,
            lacks_words=lacks_word_boundaries and not word_rules,
            result=({"script": self.script} if self.script else {})
            | counts
            | {"cleaned": dict(self.text_corpus.removed_counts)},
        )

    def ensure_prepared(self, requirements: CorpusRequirements, cache_directory: Path) -> None:
        """Tokenize plain text into `cache_directory`, unless an interrupted run has already done so."""
        if not self.text_corpus or read_manifest(cache_directory):
            return
        shutil.rmtree(cache_directory, ignore_errors=True)
        cache_directory.mkdir()
        manifest = self.write_prepared_corpus(requirements, cache_directory)
        write_manifest(manifest, cache_directory)
        counts = manifest.result
        removed = " and ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts["cleaned"].items())
        suffix = f", with {counts['entities']:,} entities" if "entities" in counts else ""
        log.info(
            f"Prepared {counts['tokens']:,} tokens in {counts['documents']:,} documents{suffix}; removed {removed}."
        )

    def open_prepared_corpus(self, requirements: CorpusRequirements, cache_directory: Path) -> PreparedCorpus:
        directory = cache_directory if self.text_corpus else self.path
        manifest = read_manifest(directory)
        assert manifest
        if self._manifest:
            self._validate_requirements(requirements, manifest)
        has_entities = bool(requirements.linker or requirements.masking == "entity")
        return PreparedCorpus.open(directory, requirements.tokenizer, has_entities, manifest.holds_pairs)

    def _validate_requirements(self, requirements: CorpusRequirements, manifest: Manifest) -> None:
        tokenizer, masking, linker = requirements
        if not is_same_tokenizer(load_tokenizer(self.path), tokenizer):
            raise ClozekitError(f"{self.path} was prepared with another tokenizer. Prepare it again with this one.")
        if linker and linker.spec != manifest.linker:
            raise ClozekitError(
                f"{self.path} was prepared without this run's linker. Prepare it again with the same --entities."
            )
        if (masking != "token" and manifest.lacks_words) or (masking == "entity" and not manifest.linker):
            raise ClozekitError(
                f"{self.path} was prepared without {masking} boundaries. Prepare it again with --masking {masking}."
            )


def sample_corpus(corpus: TextCorpus, seed: int) -> CorpusSample:
    return draw_corpus_sample((passage.text for passage in track_progress(corpus, "reading", "lines")), seed)


def _read_corpus_manifest(path: Path) -> Manifest | None:
    validate_run_finished(path)
    manifest = read_manifest(path)
    if manifest and manifest.kind != "corpus":
        raise ClozekitError(f"{path} is a {manifest.kind}, not a corpus. Pass text files, or the --out of prepare.")
    return manifest
