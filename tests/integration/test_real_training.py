"""Every public labelled dataset trains without conversion, with at most column options."""

import pytest
from support.samples import save_random_model

import clozekit

DATASETS = [
    *(("classify", f"{language}/sib200", "train.tsv", "dev.tsv") for language in ("ja", "ko", "es", "en")),
    ("classify", "ja/jnli", "test-v1.3.json", "valid-v1.3.json"),
    ("classify", "ja/jsick", "train.tsv", "test.tsv"),
    ("classify", "ko/nsmc", "train.tsv.gz", "dev.tsv"),
    ("classify", "ko/kornli", "xnli.test.ko.tsv", "xnli.dev.ko.tsv"),
    ("classify", "ko/klue-nli", "split/train.json", "split/dev.json"),
    ("classify", "es/inferes", "inferes_train.csv", "inferes_test.csv"),
    ("classify", "en/banking77", "train.csv", "test.csv"),
    ("similarity", "ja/jsts", "train-v1.3.json.gz", "valid-v1.3.json"),
    ("similarity", "ja/jsick", "jsick.tsv.gz", None),
    ("similarity", "ko/korsts", "sts-train.tsv", "sts-dev.tsv"),
    ("similarity", "ko/klue-sts", "klue-sts-v1.1_dev.json", None),
    ("tag", "ja/stockmark-ner", "split/train.json", "split/dev.json"),
    ("tag", "ja/ud-gsd", "ja_gsd-ud-test.conllu.gz", "ja_gsd-ud-dev.conllu.gz"),
    ("tag", "ko/klue-ner", "split/train.tsv.gz", "split/dev.tsv"),
    ("tag", "ko/klue-dp", "klue-dp-v1.1_dev.tsv", None),
    ("tag", "ko/ud-gsd", "ko_gsd-ud-train.conllu.gz", "ko_gsd-ud-dev.conllu"),
    ("tag", "es/meddocan", "train", "dev"),
    ("tag", "es/meddocan", "conll/train.conll.gz", "conll/dev.conll"),
    ("tag", "es/ud-gsd", "es_gsd-ud-dev.conllu.gz", "es_gsd-ud-test.conllu"),
    ("tag", "en/wnut17", "wnut17train.conll", "emerging.test.annotated"),
    ("relation", "ko/klue-re", "split/train.csv.gz", "split/dev.csv"),
    ("relation", "en/semeval2010-task8", "TRAIN_FILE.TXT", "TEST_FILE_FULL.TXT"),
    ("qa", "ja/jaquad", "train", "dev"),
    ("qa", "ja/jsquad", "test-v1.3.json", "valid-v1.3.json"),
    ("qa", "ko/korquad", "KorQuAD_v1.0_dev.json.gz", None),
    ("qa", "es/squad-es-v1.1", "split/train.json.gz", "split/dev.json"),
    ("qa", "es/squad-es-v2.0", "split/train.json.gz", "split/dev.json"),
    ("qa", "es/xquad", "xquad.es.json", None),
    ("qa", "en/xquad", "xquad.en.json", None),
    ("qa", "en/squad-v2.0", "split/train.json", "split/dev.json"),
]
DEFAULT_DATASETS = {"ja/sib200", "ko/klue-sts", "en/wnut17", "en/semeval2010-task8", "es/xquad"}  # one per task
COLUMN_OPTIONS = {"jsick.tsv.gz": {"text": "sentence_A_Ja", "split": "data"}}
QA_METRIC_BY_LANGUAGE = {"ja": "jsquad", "ko": "korquad", "es": "mlqa-es", "en": "squad"}


@pytest.fixture(scope="module")
def multilingual_model(data_directory, tmp_path_factory):
    """A one-layer BERT with random weights and a tokenizer for all four languages."""
    directory = tmp_path_factory.mktemp("multilingual")
    corpus_path, tokenizer_path = directory / "corpus.txt", directory / "tokenizer"
    texts = [(data_directory / language / "sib200/train.tsv").read_text("utf-8") for language in QA_METRIC_BY_LANGUAGE]
    corpus_path.write_text("".join(texts).replace("\t", " "), encoding="utf-8")
    clozekit.tokenizer(corpus_path, out=tokenizer_path, algorithm="byte-bpe", segmenter="none", vocab_size=6000)
    config = {"num_hidden_layers": 1, "max_position_embeddings": 256}
    return save_random_model("bert", "words", tokenizer_path, directory / "model", **config)


@pytest.mark.parametrize(
    ("task", "dataset", "train_file", "dev_file"),
    [pytest.param(*row, marks=() if row[1] in DEFAULT_DATASETS else pytest.mark.slow) for row in DATASETS],
)
def test_finetune_evaluate_and_predict_accept_dataset(
    data_directory, multilingual_model, task, dataset, train_file, dev_file, tmp_path
):
    train_path, dev_path = data_directory / dataset / train_file, dev_file and data_directory / dataset / dev_file
    options = {"steps": 20, "batch_size": 4, "eval_every": 20, "limit": 60, **COLUMN_OPTIONS.get(train_file, {})}
    result = clozekit.finetune(task, model=multilingual_model, train=train_path, dev=dev_path, out=tmp_path, **options)
    assert result["steps"] == 20
    evaluation_path = dev_path or train_path
    evaluation = clozekit.evaluate(tmp_path, evaluation_path, limit=60)
    assert evaluation["rows"] == 60
    assert len(clozekit.predict(tmp_path, evaluation_path, limit=9)) == 9
    if dev_file:
        assert evaluation["metrics"] == pytest.approx(result["dev"]["metrics"], abs=0.02)
    if task == "qa":
        assert evaluation["metric"] == QA_METRIC_BY_LANGUAGE[dataset[:2]]
