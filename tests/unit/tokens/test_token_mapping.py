import pytest
from support.tokenizer_builders import train_small_tokenizer, write_tokenizer_files

from clozekit.tokens.serialization import load_tokenizer
from clozekit.tokens.token_mapping import has_same_vocabulary, map_tokens

TEXTS = ["the cats sat on the mats", "the cat is in Paris", "año 한국"] * 5
ALGORITHMS = ["wordpiece", "bpe", "byte-bpe"]


def map_pieces(source, target, texts=()):
    return {
        target.subword_model.id_to_piece(token_id): list(map(source.subword_model.id_to_piece, source_ids))
        for token_id, source_ids in enumerate(map_tokens(source, target, texts))
    }


@pytest.fixture
def build_wordpiece(tmp_path_factory):
    def build_tokenizer(pieces, **config):
        config = {"do_lower_case": False, "tokenize_chinese_chars": True} | config
        return load_tokenizer(write_tokenizer_files(tmp_path_factory.mktemp("wordpiece"), pieces.split(), **config))

    return build_tokenizer


@pytest.mark.parametrize("texts", [[], TEXTS], ids=["without texts", "with texts"])
@pytest.mark.parametrize("source_algorithm", ALGORITHMS)
@pytest.mark.parametrize("target_algorithm", ALGORITHMS)
def test_shared_tokens_match_across_conventions(source_algorithm, target_algorithm, texts):
    source, target = (train_small_tokenizer(TEXTS, algorithm=name) for name in (source_algorithm, target_algorithm))
    mapping = map_tokens(source, target, texts)
    for role in ("pad", "unk", "cls", "sep", "mask"):
        assert mapping[target.get_special_token_id(role)] == (source.get_special_token_id(role),)
    # The first word is skipped, because a byte-level vocabulary has no marker on it.
    source_ids, target_ids = (
        tokenizer.encode_to_ids(["the cats sat in Paris"])[0][1:] for tokenizer in (source, target)
    )
    assert [mapping[token_id] for token_id in target_ids] == [(token_id,) for token_id in source_ids]


def test_new_tokens_get_their_source_pieces(build_wordpiece):
    source = build_wordpiece("q c ##a ##t ##s s cat")
    pieces = map_pieces(source, build_wordpiece("cats ##ats ##s s c한t 한"))
    assert pieces["cats"] == ["cat", "##s"]
    assert pieces["##ats"] == ["##a", "##t", "##s"]
    assert (pieces["##s"], pieces["s"]) == (["##s"], ["s"])
    assert (pieces["c한t"], pieces["한"]) == (["c", "##t"], [])


def test_context_selects_the_source_token(build_wordpiece):
    source = build_wordpiece("q 東 ##東 京 ##京 の ##の Paris paris")
    texts = ["東京の東京の", "in Paris"] * 5
    target = train_small_tokenizer(texts, algorithm="bpe", segmenter="none", lowercase=True, min_frequency=10**6)
    assert map_pieces(source, target)["の"] == ["##の"]
    assert map_pieces(source, target, texts)["の"] == ["の"]
    assert map_pieces(source, target)["京"] == ["京"]  # the source tokenizer never produces ##京
    uncased = build_wordpiece("paris", do_lower_case=True)
    assert map_pieces(source, uncased)["paris"] == ["paris"]
    assert map_pieces(source, uncased, texts)["paris"] == ["Paris"]
    assert map_pieces(uncased, source)["Paris"] == ["paris"]


def test_byte_tokens_match_by_value():
    source = train_small_tokenizer(["the cat"], algorithm="byte-bpe")
    target = train_small_tokenizer(["한 항 할 합"] * 5, algorithm="byte-bpe", segmenter="none")
    pieces = map_pieces(source, target, ["한 항 할 합"])
    assert any(len(source_pieces) == 2 for source_pieces in pieces.values())  # two of a syllable's three bytes
    assert all("".join(source_pieces) == piece for piece, source_pieces in pieces.items())


def test_vocabulary_comparison_ignores_normalization(build_wordpiece):
    assert has_same_vocabulary(build_wordpiece("a b"), build_wordpiece("a b", do_lower_case=True))
    assert not has_same_vocabulary(build_wordpiece("a b"), build_wordpiece("b a"))
    assert not has_same_vocabulary(build_wordpiece("a b"), build_wordpiece("a b c"))
