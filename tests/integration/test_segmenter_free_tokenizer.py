"""The default tokenizer of Japanese, Korean, Chinese and Thai, which needs its segmenter only for training."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given
from support.interruption import interrupt_at_step
from support.samples import UNICODE_EDGE_CASE_TEXT, assert_valid_offsets
from support.tokenizer_builders import encode_text, get_token_texts, run_tokenizer_command, train_small_tokenizer

import clozekit
from clozekit import ClozekitError
from clozekit.batching.corpus import PreparedCorpus
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.records import Record
from clozekit.storage.output_directory import list_checkpoints
from clozekit.tasks.registry import PRETRAINING_TASK, build_task
from clozekit.tokens import segmenters, training

# Each sentence with `|` at the morpheme boundaries that are not spaces.
SENTENCES = {
    "Japanese": ["学生|は|東京|で|新聞|を|読む|。", "先生|が|大学|で|New York|の|写真|を|見る|。"],
    "Korean": ["학생|은 서울|에서 신문|을 읽|는다|.", "서울|의 학교|에 학생|이 많|다|."],
    "Chinese": ["我们|在|北京|研究|语言|。", "学生|喜欢|音乐|。"],
    "Thai": ["ฉัน|ชอบ|อ่านหนังสือ", "เขา|กินข้าว ฉัน|ชอบ|แมว"],
}
RUNTIMES_DIRECTORY = Path(__file__).parents[1] / "runtimes"
SMALL_MODEL = {"layers": 1, "width": 32, "max_length": 32, "batch_size": 2}


def get_texts(script):
    return [sentence.replace("|", "") for sentence in SENTENCES[script]]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The directory of a default tokenizer, by script."""
    return {
        script: run_tokenizer_command(tmp_path_factory.mktemp(script), get_texts(script) * 50) for script in SENTENCES
    }


@pytest.fixture
def uninstall_segmenters(monkeypatch):
    def uninstall():
        segmenters.load_segmenter.cache_clear()
        for module in ("fugashi", "rjieba", "pythainlp.tokenize"):
            monkeypatch.setitem(sys.modules, module, None)

    return uninstall


@pytest.mark.parametrize("script", SENTENCES)
def test_raw_text_splits_into_morphemes_without_a_segmenter(script, directories, uninstall_segmenters):
    uninstall_segmenters()
    tokenizer = clozekit.load_tokenizer(directories[script])
    for sentence, text in zip(SENTENCES[script], get_texts(script), strict=True):
        assert get_token_texts(tokenizer, text) == sentence.replace("|", " ").split()
        assert tokenizer.subword_model.decode(encode_text(tokenizer, text)) == text


@pytest.mark.parametrize("script", SENTENCES)
def test_ids_match_transformers_and_tokenizers(script, directories):
    tokenizer = clozekit.load_tokenizer(directories[script])
    auto_tokenizer = transformers.AutoTokenizer.from_pretrained(directories[script])
    backend = tokenizers.Tokenizer.from_file(str(directories[script] / "tokenizer.json"))
    backend.encode_special_tokens = True
    first, second = get_texts(script)

    @given(UNICODE_EDGE_CASE_TEXT)
    def assert_ids_match(infix):
        text = f"{infix}{first}{infix}{second} {infix}。{infix}"
        (actual,) = tokenizer.encode([(text, second)])
        assert actual.ids.tolist() == backend.encode(text, second).ids
        assert actual.ids.tolist() == auto_tokenizer(text, second, split_special_tokens=True)["input_ids"]
        assert_valid_offsets(tokenizer, text)

    assert_ids_match()


@pytest.mark.skipif(not (RUNTIMES_DIRECTORY / "node_modules").is_dir(), reason="`make test` installs it with npm")
def test_ids_match_transformers_js(directories, tmp_path):
    edge_cases = ["😀😀 𠮷鰯鰯", " a\n\x85b\ufeff  New　Ｙork ", "KIR İstanbul ΟΔΟΣ", "東京" * 300, ""]
    texts = {str(directory): get_texts(script) + edge_cases for script, directory in directories.items()}
    texts[str(run_tokenizer_command(tmp_path, ["kır istanbul οδος"] * 2, lowercase=True))] = edge_cases[2:3]
    command = ["node", RUNTIMES_DIRECTORY / "run_tokenizers.js"]
    process = subprocess.run(command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True)
    assert json.loads(process.stdout) == {
        directory: [encoding.ids.tolist() for encoding in clozekit.load_tokenizer(directory).encode(texts[directory])]
        for directory in texts
    }


@pytest.mark.parametrize(
    ("script", "text", "expected"),
    [
        ("Japanese", "東京鰯新聞😀", ["東京", "?", "新聞", "?"]),
        ("Japanese", "Ｎｅｗ\n　York", ["Ｎｅｗ", "York"]),
        ("Japanese", "東京" * 600, ["東京"] * 600),
        ("Korean", "서울뷁에서\t학생", ["서울", "?", "에서", "학생"]),
    ],
    ids=["unseen", "full-width", "long", "korean"],
)
def test_only_unseen_characters_are_unknown(script, text, expected, directories):
    assert get_token_texts(clozekit.load_tokenizer(directories[script]), text) == expected


def test_every_character_of_the_corpus_is_known():
    texts = [*get_texts("Japanese") * 20, "㋿ ㍿ ｶﾞ ゛ ΟΔΟΣ İ 𠮷 Š"]
    for lowercase in (False, True):
        tokenizer = train_small_tokenizer(texts, lowercase=lowercase)
        assert not tokenizer.has_rules
        assert tokenizer.unknown_id not in encode_text(tokenizer, texts[-1])


def test_training_is_deterministic():
    texts = [
        "".join(words) for words in product(["東京", "京都", "大学"], ["は", "の", "を"], ["学生", "生活", "活動"])
    ]
    trained = [train_small_tokenizer(texts, vocab_size=20) for _ in range(3)]
    assert {(tokenizer.digest, tokenizer.vocab_size) for tokenizer in trained} == {(trained[0].digest, 20)}


@pytest.mark.parametrize(
    "options", [{"segmenter": "mecab"}, {"dictionary": "ipadic"}, {"algorithm": "bpe"}, {"portable": True}]
)
def test_explicit_options_keep_the_segmenter_at_inference(options):
    assert train_small_tokenizer(get_texts("Japanese"), **options).rules.segmenter == "mecab"


@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("Japanese", "学生は[MASK]で新聞を[MASK]。"),
        ("Korean", "학생은 [MASK]에서 [MASK] 읽는다"),
        ("Korean", "[MASK]의 학교"),
    ],
)
def test_text_after_a_mask_gets_no_space_marker(script, text, directories):
    tokenizer = clozekit.load_tokenizer(directories[script])
    task = build_task(TaskSpec(task=PRETRAINING_TASK, max_length=64), tokenizer)
    ((example,),) = [encoded.examples for encoded in task.encode_records([Record(text)])]
    ids = example.tokens["ids"].tolist()
    assert ids == transformers.AutoTokenizer.from_pretrained(directories[script])(text)["input_ids"]
    assert tokenizer.subword_model.id_to_piece(ids[ids.index(tokenizer.get_special_token_id("mask")) + 1])[0] != "▁"


@pytest.mark.parametrize("arch", ["modern", "roberta", "bert"])
def test_pretrained_model_runs_in_transformers_without_a_segmenter(arch, directories, uninstall_segmenters, tmp_path):
    clozekit.pretrain(directories["Korean"].parent / "corpus.txt", out=tmp_path, arch=arch, steps=1, **SMALL_MODEL)
    uninstall_segmenters()
    text = "학생은 [MASK]에서 신문을 읽는다."
    expected = clozekit.load(tmp_path, precision="fp32").predict(text)["candidates"][0]
    candidates = transformers.pipeline("fill-mask", str(tmp_path), device="cpu")(text, top_k=10)
    actual = next(candidate for candidate in candidates if not candidate["token_str"].startswith("["))
    assert actual["token_str"].strip() == expected["token"].strip()
    assert actual["score"] == pytest.approx(expected["score"], rel=1e-4)


@pytest.mark.parametrize("english_line_count", [0, 300])
def test_word_masking_gets_morpheme_and_sentence_starts(english_line_count, directories, tmp_path):
    lines = ["York"] * english_line_count + ["京都で読む。新聞を見る。"]
    (tmp_path / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")
    clozekit.prepare(tmp_path / "corpus.txt", tokenizer=directories["Japanese"], masking="word", out=tmp_path / "out")
    corpus = PreparedCorpus.open(tmp_path / "out", clozekit.load_tokenizer(directories["Japanese"]))
    line_start = corpus.lines[-2]
    assert np.flatnonzero(~corpus.word_starts[line_start:]).tolist() == [1]  # 京都 is two tokens
    assert (corpus.sentences[-3:] - line_start).tolist() == [0, 5, 9]


@pytest.mark.parametrize("deleted_patterns", [[], ["train/*"], ["train/*", "checkpoints/*/clozekit.json"]])
def test_interrupted_run_never_resumes_with_another_tokenizer(deleted_patterns, directories, tmp_path):
    def run_pretraining():
        corpus_path = directories["Japanese"].parent / "corpus.txt"
        clozekit.pretrain(corpus_path, out=tmp_path, steps=3, **SMALL_MODEL)

    with patch.object(training, "is_segmenter_training_only", return_value=False):  # the earlier default
        interrupt_at_step(1, run_pretraining)
    (scratch_directory,) = tmp_path.rglob("scratch")
    assert list_checkpoints(scratch_directory)
    for path in [path for pattern in deleted_patterns for path in scratch_directory.glob(pattern)]:
        path.unlink()
    if len(deleted_patterns) == 2:
        with pytest.raises(ClozekitError, match="cannot resume with its tokenizer"):
            run_pretraining()
    else:
        run_pretraining()
        assert clozekit.load_tokenizer(tmp_path).rules.segmenter == "mecab"
