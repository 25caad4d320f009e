"""`clozekit tokenizer`"""

from functools import cache
from pathlib import Path
from typing import Any

from clozekit.data.corpus import TextCorpus
from clozekit.pipelines.corpus_source import sample_corpus
from clozekit.schemas.manifest import Manifest
from clozekit.schemas.options import TokenizerOptions
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import execute_run
from clozekit.tokens.evaluation import TokenizerEvaluator
from clozekit.tokens.serialization import load_tokenizer, save_tokenizer
from clozekit.tokens.training import select_algorithm, select_word_rules, train_tokenizer
from clozekit.tokens.words import format_segmenter


def tokenizer(options: TokenizerOptions) -> dict[str, Any]:
    corpus = TextCorpus.from_patterns(options.corpus, options.encoding, options.limit)
    overrides = None if options.out else options
    tokenizers = {
        name: load_tokenizer(resolve_model_path(name, with_weights=False), overrides) for name in options.compare or []
    }
    get_sample = cache(lambda: sample_corpus(corpus, options.seed))

    def train_and_save(staging_directory: Path, _: Path) -> Manifest:
        new_tokenizer = train_tokenizer(get_sample(), options, worker_count=options.threads)
        spec = save_tokenizer(new_tokenizer, staging_directory)
        summary = {
            "algorithm": select_algorithm(options, get_sample().script),
            "segmenter": format_segmenter(spec.rules),
        }
        return Manifest(kind="tokenizer", tokenizer=spec, result=summary | {"vocab_size": new_tokenizer.vocab_size})

    result: dict[str, Any] = {}
    if options.out:
        result = execute_run(options, compute_fingerprint(options, compute_file_digests(corpus.paths)), train_and_save)
        tokenizers = {str(options.out): load_tokenizer(options.out)} | tokenizers
    # The statistics quote the corpus, so they are not stored in the output directory, which may be shared.
    evaluator = TokenizerEvaluator(get_sample().texts, select_word_rules(options, get_sample().script))
    segmenter = "spaces and punctuation" if evaluator.rules.segmenter == "basic" else format_segmenter(evaluator.rules)
    statistics = {name: evaluator.compute_metrics(candidate) for name, candidate in tokenizers.items()}
    return result | {"words_by": segmenter, "tokenizers": statistics}
