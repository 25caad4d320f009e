"""Loads a tokenizer from a directory, and saves one so that transformers either gives the same ids or fails."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from clozekit.errors import ClozekitError
from clozekit.schemas.manifest import MANIFEST_FILE, read_manifest
from clozekit.schemas.option_groups import SegmentationOptions
from clozekit.schemas.parsing import read_settings
from clozekit.schemas.tokens import TokenizerSpec
from clozekit.tokens import bert_japanese
from clozekit.tokens.dictionaries import resolve_dictionary_path, save_dictionary, strip_dictionary_path
from clozekit.tokens.fast_model import FastSubwordModel
from clozekit.tokens.importing import import_tokenizer, validate_tokenizer_json_version
from clozekit.tokens.module_lowercasing import apply_module_lowercasing
from clozekit.tokens.overrides import apply_overrides
from clozekit.tokens.segmenters import load_segmenter
from clozekit.tokens.sentencepiece_model import SentencePieceModel
from clozekit.tokens.subwords import SubwordModel
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.transformers_classes import TOKENIZER_CONFIG_FILE, PythonSubwordModel, load_with_transformers
from clozekit.tokens.words import format_segmenter

_PROBE_TEXTS = [
    "El niño pagó 1.250,50 € en Málaga; ¿Why Not?",
    "国立国会図書館の外国人参政権に関する資料を、ｶﾞｲﾄﾞさんは読ませていただきました。",
    "아버지가 서울특별시청에서 한국어를 가르치셨습니다.",
    "我们在北京大学研究自然语言处理。ฉันชอบอ่านหนังสือภาษาไทย",
]
# Without a vocabulary file, some classes would load with only five special tokens. An invalid `padding_side` makes
# every class raise an error that quotes this value.
_UNLOADABLE_CONFIG = {
    "padding_side": "none. transformers cannot run this tokenizer: get its ids from clozekit.load_tokenizer"
}


def load_tokenizer(
    directory: Path, overrides: SegmentationOptions | None = None, moved_dictionary: str | None = None
) -> Tokenizer:
    """Load a tokenizer. `moved_dictionary` relocates its dictionary and, unlike an override, must pass the probes."""
    overrides, relocation = overrides or SegmentationOptions(), SegmentationOptions(dictionary=moved_dictionary)
    manifest = read_manifest(directory)
    if not (manifest and (spec := manifest.tokenizer)):
        tokenizer = import_tokenizer(directory, bool(overrides.segmenter or overrides.dictionary or moved_dictionary))
        if overrides.lowercase is None:
            tokenizer = apply_module_lowercasing(tokenizer, directory)
        return apply_overrides(apply_overrides(tokenizer, relocation), overrides)
    model, rules = _load_subword_model(directory / spec.subwords, spec), resolve_dictionary_path(spec.rules, directory)
    tokenizer = apply_overrides(Tokenizer(model, spec.specials, rules, spec.uses_segments), relocation)
    if not overrides.dictionary and overrides.segmenter in (None, spec.rules.segmenter):
        _validate_probes(tokenizer, spec, directory)
    return apply_overrides(tokenizer, overrides)


def save_tokenizer(
    tokenizer: Tokenizer,
    directory: Path,
    *,
    max_length: int | None = None,
    supports_tokenizer_class: bool = True,
    type_vocab_size: int = 2,
    splits_special_tokens: bool = False,
) -> TokenizerSpec:
    """Write the tokenizer's files, and return its section of `clozekit.json`."""
    model = tokenizer.subword_model
    spec = TokenizerSpec(
        subwords=_get_model_file_name(tokenizer),
        albert_rules=isinstance(model, SentencePieceModel) and model.albert_rules,
        rules=strip_dictionary_path(tokenizer.rules),
        specials=tokenizer.special_tokens,
        uses_segments=tokenizer.uses_segments,
        dictionary_entries=_get_dictionary_size(tokenizer),
        probes=_compute_probes(tokenizer),
    )
    files = {str(spec.subwords): model.serialized}
    segment_inputs = ["token_type_ids"] if tokenizer.uses_segments and type_vocab_size > 1 else []
    config: dict[str, Any] = {
        # With any other class, transformers rebuilds the normalizer from that class's defaults.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *segment_inputs, "attention_mask"],
        **{f"{role}_token": token for role, token in tokenizer.special_tokens.items()},
        **({"model_max_length": max_length} if max_length else {}),
        **({"split_special_tokens": True} if splits_special_tokens else {}),
    }
    if isinstance(model, PythonSubwordModel):
        files, config = dict(model.files), json.loads(model.files[TOKENIZER_CONFIG_FILE])
    elif spec.subwords != "tokenizer.json":
        # For a modernbert model, AutoTokenizer ignores `tokenizer_class`.
        exported = bert_japanese.export_tokenizer(tokenizer) if supports_tokenizer_class else None
        class_config, class_files = exported or (_UNLOADABLE_CONFIG, {})
        config, files = config | class_config, files | class_files
    files[TOKENIZER_CONFIG_FILE] = json.dumps(config, indent=2).encode() + b"\n"
    for name, content in files.items():
        (directory / name).write_bytes(content)
    save_dictionary(tokenizer.rules, directory)
    return spec


def is_loadable_in_transformers(directory: Path) -> bool:
    """Return whether `AutoTokenizer` loads the files that `save_tokenizer` wrote."""
    return read_settings(directory / TOKENIZER_CONFIG_FILE).get("padding_side") != _UNLOADABLE_CONFIG["padding_side"]


def is_same_tokenizer(first: Tokenizer, second: Tokenizer) -> bool:
    """Compare two tokenizers, ignoring the paths of their custom dictionaries."""
    first_key, second_key = (
        (tokenizer.model_identity, strip_dictionary_path(tokenizer.rules), _get_dictionary_size(tokenizer))
        for tokenizer in (first, second)
    )
    return first_key == second_key


def _get_model_file_name(tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer.subword_model, PythonSubwordModel):
        return TOKENIZER_CONFIG_FILE
    if isinstance(tokenizer.subword_model, SentencePieceModel):
        return "subwords.model"
    return "subwords.json" if tokenizer.has_rules else "tokenizer.json"


def _load_subword_model(path: Path, spec: TokenizerSpec) -> SubwordModel:
    content = path.read_bytes()
    try:
        if path.name == TOKENIZER_CONFIG_FILE:
            return load_with_transformers(path.parent, use_model_config=False)[0]
        if path.suffix == ".model":
            return SentencePieceModel(content, spec.albert_rules)
        return FastSubwordModel(tokenizers.Tokenizer.from_buffer(content))
    except (ValueError, RuntimeError, TypeError, OSError) as error:
        validate_tokenizer_json_version(path, content)
        raise ClozekitError(f"{path} cannot be read ({error}). Copy or download it again.") from None


def _get_dictionary_size(tokenizer: Tokenizer) -> int | None:
    return None if tokenizer.rules.segmenter == "none" else load_segmenter(tokenizer.rules).dictionary_size


def _compute_probes(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Encode `_PROBE_TEXTS` and a concatenation of vocabulary words. The user's text is never stored."""
    sampled_ids = range(0, tokenizer.vocab_size, max(1, tokenizer.vocab_size // 60))
    words = (tokenizer.decode_token(token_id).strip() for token_id in sampled_ids)
    texts = [*_PROBE_TEXTS, "".join(filter(str.isalpha, words))]
    return dict(zip(texts, tokenizer.encode_to_ids(texts), strict=True))


def _validate_probes(tokenizer: Tokenizer, spec: TokenizerSpec, directory: Path) -> None:
    actual_probes = zip(spec.probes, tokenizer.encode_to_ids(list(spec.probes)), strict=True)
    mismatches = [f"the ids of {text[:20]!r} differ" for text, ids in actual_probes if ids != spec.probes[text]]
    if (dictionary_size := _get_dictionary_size(tokenizer)) != spec.dictionary_entries:
        mismatches.append(f"the dictionary has {dictionary_size} entries instead of {spec.dictionary_entries}")
    if mismatches:
        raise ClozekitError(
            f"{directory} no longer tokenizes as {MANIFEST_FILE} records: {mismatches[0]}. Restore its files and its "
            f"segmenter ({format_segmenter(spec.rules)}). To use another dictionary, pass --dictionary to "
            "convert or finetune."
        )
