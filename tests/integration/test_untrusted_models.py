"""Loading a model executes none of its code, and reads no file outside its directory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.model_files import update_json_file
from support.samples import save_random_model

import clozekit
from clozekit import ClozekitError
from clozekit.storage.hub import resolve_model_path


@pytest.fixture
def model_directory(pretrained_directory, tmp_path):
    return shutil.copytree(pretrained_directory, tmp_path / "model")


def test_pickle_payload_is_not_executed(model_directory, tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "executed",)

    (model_directory / "model.safetensors").unlink()
    torch.save({"weight": FileCreatingPayload()}, model_directory / "pytorch_model.bin")
    with pytest.raises(ClozekitError, match="is not loaded"):
        clozekit.load(model_directory)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{external_path}", "link", 3])
def test_shard_index_rejects_external_paths(shard, model_directory, tmp_path):
    external_path = (model_directory / "model.safetensors").rename(tmp_path / "outside.safetensors")
    (model_directory / "link").symlink_to(external_path)
    weight_map = {"a": shard.format(external_path=external_path) if isinstance(shard, str) else shard}
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ClozekitError, match=r"is missing|outside the model directory"):
        clozekit.load(model_directory)


@pytest.mark.parametrize("name", ["tokenizer.json", "heads.safetensors", "linker/key", "own-dictionary/COPYING"])
def test_symlink_outside_model_directory_is_rejected(name, model_directory, tmp_path):
    (tmp_path / "private").write_text("secret")
    link = model_directory / name
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(model_directory / "config.json")
    (model_directory / "my-notes.txt").symlink_to(tmp_path / "private")
    (tmp_path / "latest").symlink_to(model_directory)
    assert resolve_model_path(str(tmp_path / "latest")) == tmp_path / "latest"
    link.unlink()
    link.symlink_to(tmp_path / "private")
    with pytest.raises(ClozekitError, match="outside the model directory"):
        resolve_model_path(str(model_directory))


@pytest.mark.parametrize("location", ["../../weights", "{external_path}", "link"])
def test_onnx_external_data_outside_model_directory_is_rejected(location, exported_directory, tmp_path):
    import onnx

    model_directory = shutil.copytree(exported_directory, tmp_path / "model")
    external_path = (model_directory / "onnx/model.onnx_data").rename(tmp_path / "weights")
    (model_directory / "onnx/link").symlink_to(external_path)
    graph = onnx.load(model_directory / "onnx/unpadded.pb", load_external_data=False)
    for entry in (
        entry for tensor in graph.graph.initializer for entry in tensor.external_data if entry.key == "location"
    ):
        entry.value = location.format(external_path=external_path)
    (model_directory / "onnx/unpadded.pb").write_bytes(graph.SerializeToString())
    with pytest.raises(ClozekitError, match=r"cannot be opened|outside the model directory"):
        clozekit.load(model_directory)


def test_config_cannot_select_attention_kernel(tokenizer_directory, tmp_path):
    model_directory = save_random_model("albert", "words", tokenizer_directory, tmp_path)
    keys = ("attn_implementation", "_attn_implementation", "_attn_implementation_internal")
    update_json_file(
        model_directory / "config.json",
        **dict.fromkeys(keys, "no such kernel"),
        quantization_config={"quant_method": "awq"},
    )
    assert clozekit.load(model_directory).backend.network.model.config._attn_implementation in ("sdpa", "eager")


def test_tokenizer_config_cannot_select_external_file(tokenizer_directory, tmp_path):
    model_directory = shutil.copytree(
        tokenizer_directory, tmp_path / "model", ignore=shutil.ignore_patterns("clozekit.json")
    )
    update_json_file(model_directory / "tokenizer_config.json", tokenizer_class="MPNetTokenizer")
    vocab_size = clozekit.load_tokenizer(model_directory).vocab_size
    tokenizer_json = json.loads((model_directory / "tokenizer.json").read_text("utf-8"))
    tokenizer_json["model"]["vocab"] |= {"private": vocab_size}
    (external_path := tmp_path / "tokenizer.1.0.json").write_text(json.dumps(tokenizer_json))
    update_json_file(
        model_directory / "tokenizer_config.json",
        fast_tokenizer_files=[f"../{external_path.name}"],
        tokenizer_file=str(external_path),
    )
    assert clozekit.load_tokenizer(model_directory).vocab_size == vocab_size


def test_dictionary_is_copied_without_recording_its_path(tmp_path):
    dictionary_directory = shutil.copytree(pytest.importorskip("ipadic").DICDIR, tmp_path / "private-dictionary")
    (corpus := tmp_path / "corpus.txt").write_text("山田さんは東京で働く。\n大阪へ行く。\n" * 20, "utf-8")
    clozekit.tokenizer(corpus, out=tmp_path / "tokenizer", dictionary=dictionary_directory)
    shutil.rmtree(dictionary_directory)
    options = {"tokenizer": tmp_path / "tokenizer", "entities": "proper-nouns"}
    clozekit.prepare(corpus, out=tmp_path / "corpus", **options)
    clozekit.pretrain(
        tmp_path / "corpus", out=tmp_path / "model", layers=1, width=32, steps=1, max_length=16, **options
    )
    for path in tmp_path.rglob("*.[jm][sd]*"):
        assert str(tmp_path) not in path.read_text("utf-8"), path
    shutil.rmtree(tmp_path / "tokenizer")
    moved_directory = (tmp_path / "model").rename(tmp_path / "moved")
    assert clozekit.load(moved_directory).task.linker.find_entities(["東京で働く"])[0][0].label == "place"

    other_dictionary = shutil.copytree(moved_directory / "own-dictionary", tmp_path / "other")
    with (other_dictionary / "dicrc").open("a") as file:
        file.write("userdic = words.dic\n")
    with pytest.raises(ClozekitError, match="names a userdic"):
        clozekit.load(moved_directory, dictionary=other_dictionary)


def test_mecab_dictionary_path_in_tokenizer_config_is_not_used(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n東京\n", "utf-8")
    options = {"mecab_dic": None, "mecab_option": f"-d {pytest.importorskip('ipadic').DICDIR}"}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"word_tokenizer_type": "mecab", "mecab_kwargs": options})
    )
    with pytest.raises(ClozekitError, match="Select one with --dictionary"):
        clozekit.load_tokenizer(tmp_path).encode(["東京"])
