"""The architectures that the padding-free encoder implements. Their tensor names serve both loading and saving."""

from dataclasses import replace

from clozekit.modeling.architectures.base import Architecture, ConfigKey, ModuleNames, Preset


def _build_head_modules(projection: str, dense: str = "", norm: str = "") -> ModuleNames:
    return {"": (projection,), "dense": (dense,), "norm": (norm,)}


_ENTITY_MODULES: ModuleNames = {"embeddings.entities": ("embeddings.entity_embeddings",)}
_EMBEDDING_MODULES: ModuleNames = _ENTITY_MODULES | {
    "embeddings.words": ("embeddings.word_embeddings",),
    "embeddings.positions": ("embeddings.position_embeddings",),
    "embeddings.segments": ("embeddings.token_type_embeddings",),
    "embeddings.norm": ("embeddings.LayerNorm",),
}
_TOKEN_HEAD_MODULES = {"tags": _build_head_modules("classifier"), "answers": _build_head_modules("qa_outputs")}
_HIDDEN_DROPOUT = ConfigKey("hidden_dropout_prob")
_CLASSIFIER_DROPOUT = ConfigKey("classifier_dropout", fallback="hidden_dropout_prob")

BERT = Architecture(
    class_prefix="Bert",
    tensor_prefix="bert.",
    config_defaults={
        **{"hidden_act": "gelu", "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
        **{"classifier_dropout": None, "max_position_embeddings": 512, "type_vocab_size": 2},
        **{"initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0},
    },
    encoder_settings={
        "activation": ConfigKey("hidden_act"),
        "norm_eps": ConfigKey("layer_norm_eps"),
        "type_vocab_size": ConfigKey("type_vocab_size"),
        "attention_dropout": ConfigKey("attention_probs_dropout_prob"),
        **dict.fromkeys(["embedding_dropout", "attention_output_dropout", "ffn_output_dropout"], _HIDDEN_DROPOUT),
    },
    head_settings={
        **{name: {"activation": "tanh", "output_dropout": _CLASSIFIER_DROPOUT} for name in ("classes", "choices")},
        "tags": {"output_dropout": _CLASSIFIER_DROPOUT},
    },
    encoder_modules={
        **_EMBEDDING_MODULES,
        "layers.{}.qkv": tuple(f"encoder.layer.{{}}.attention.self.{name}" for name in ("query", "key", "value")),
        "layers.{}.attention_out": ("encoder.layer.{}.attention.output.dense",),
        "layers.{}.attention_norm": ("encoder.layer.{}.attention.output.LayerNorm",),
        "layers.{}.ffn_in": ("encoder.layer.{}.intermediate.dense",),
        "layers.{}.ffn_out": ("encoder.layer.{}.output.dense",),
        "layers.{}.ffn_norm": ("encoder.layer.{}.output.LayerNorm",),
    },
    head_modules={
        **_TOKEN_HEAD_MODULES,
        "words": _build_head_modules(
            "cls.predictions", "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
        ),
        **dict.fromkeys(["classes", "choices"], _build_head_modules("classifier", "bert.pooler.dense")),
        "next": _build_head_modules("cls.seq_relationship", "bert.pooler.dense"),
    },
    decoder_module="cls.predictions.decoder",
)

_ERNIE = replace(
    BERT,
    class_prefix="Ernie",
    tensor_prefix="ernie.",
    head_modules={
        **_TOKEN_HEAD_MODULES,
        "words": BERT.head_modules["words"],
        **dict.fromkeys(["classes", "choices"], _build_head_modules("classifier", "ernie.pooler.dense")),
    },
)

_ROBERTA = replace(
    BERT,
    class_prefix="Roberta",
    tensor_prefix="roberta.",
    config_defaults={**BERT.config_defaults, "pad_token_id": 1},
    head_settings={
        **BERT.head_settings,
        "words": {"activation": "gelu"},
        "classes": {**BERT.head_settings["classes"], "dense_dropout": _CLASSIFIER_DROPOUT},
        "choices": {"activation": "tanh", "output_dropout": _HIDDEN_DROPOUT},
    },
    head_modules={
        **_TOKEN_HEAD_MODULES,
        "words": _build_head_modules("lm_head", "lm_head.dense", "lm_head.layer_norm"),
        "classes": _build_head_modules("classifier.out_proj", "classifier.dense"),
        "choices": _build_head_modules("classifier", "roberta.pooler.dense"),
    },
    decoder_module="lm_head.decoder",
    offsets_positions=True,
    tokenizer_algorithm="byte-bpe",
)

_ELECTRA = replace(
    BERT,
    class_prefix="Electra",
    tensor_prefix="electra.",
    config_defaults={
        **BERT.config_defaults,
        "embedding_size": 128,
        "summary_activation": "gelu",
        "summary_last_dropout": 0.1,
    },
    encoder_settings={**BERT.encoder_settings, "embedding_size": ConfigKey("embedding_size", is_size=True)},
    head_settings={
        **_ROBERTA.head_settings,
        "classes": {**_ROBERTA.head_settings["classes"], "activation": "gelu"},
        "choices": {"activation": ConfigKey("summary_activation"), "output_dropout": ConfigKey("summary_last_dropout")},
    },
    encoder_modules=BERT.encoder_modules | {"embeddings.projection": ("embeddings_project",)},
    head_modules={
        **_ROBERTA.head_modules,
        "words": _build_head_modules(
            "generator_lm_head", "generator_predictions.dense", "generator_predictions.LayerNorm"
        ),
        "choices": _build_head_modules("classifier", "sequence_summary.summary"),
    },
    decoder_module="generator_lm_head",
)

_DISTILBERT = Architecture(
    class_prefix="DistilBert",
    tensor_prefix="distilbert.",
    config_defaults={
        **{"activation": "gelu", "dropout": 0.1, "attention_dropout": 0.1, "seq_classif_dropout": 0.2},
        **{"qa_dropout": 0.1, "max_position_embeddings": 512, "initializer_range": 0.02, "pad_token_id": 0},
    },
    shape_keys={"layers": "n_layers", "width": "dim", "heads": "n_heads", "ffn": "hidden_dim"},
    encoder_settings={
        "activation": ConfigKey("activation"),
        "norm_eps": 1e-12,
        "attention_dropout": ConfigKey("attention_dropout"),
        **dict.fromkeys(["embedding_dropout", "ffn_output_dropout"], ConfigKey("dropout")),
    },
    head_settings={
        **{
            name: {"activation": "relu", "output_dropout": ConfigKey("seq_classif_dropout")}
            for name in ("classes", "choices")
        },
        "tags": {"output_dropout": ConfigKey("dropout")},
        "answers": {"output_dropout": ConfigKey("qa_dropout")},
    },
    encoder_modules={
        **_EMBEDDING_MODULES,
        "layers.{}.qkv": tuple(f"transformer.layer.{{}}.attention.{name}_lin" for name in "qkv"),
        "layers.{}.attention_out": ("transformer.layer.{}.attention.out_lin",),
        "layers.{}.attention_norm": ("transformer.layer.{}.sa_layer_norm",),
        "layers.{}.ffn_in": ("transformer.layer.{}.ffn.lin1",),
        "layers.{}.ffn_out": ("transformer.layer.{}.ffn.lin2",),
        "layers.{}.ffn_norm": ("transformer.layer.{}.output_layer_norm",),
    },
    head_modules={
        **_TOKEN_HEAD_MODULES,
        "words": _build_head_modules("vocab_projector", "vocab_transform", "vocab_layer_norm"),
        **dict.fromkeys(["classes", "choices"], _build_head_modules("classifier", "pre_classifier")),
    },
    decoder_module="vocab_projector",
)

_MODERNBERT_HEAD = {"activation": ConfigKey("classifier_activation"), "dense_bias": ConfigKey("classifier_bias")}
_MODERNBERT_TASK_HEAD = {**_MODERNBERT_HEAD, "has_norm": True, "output_dropout": ConfigKey("classifier_dropout")}
_MODERNBERT = Architecture(
    class_prefix="ModernBert",
    tensor_prefix="model.",
    config_defaults={
        **{"hidden_activation": "gelu", "classifier_activation": "gelu", "classifier_pooling": "cls"},
        **{"max_position_embeddings": 8192, "initializer_range": 0.02, "norm_eps": 1e-5, "pad_token_id": 50283},
        **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], False),
        **dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"], 0.0),
        **{"decoder_bias": True, "local_attention": 128, "global_attn_every_n_layers": 3},
        **{"global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0},
    },
    encoder_settings={
        **{name: ConfigKey(name) for name in ("norm_eps", "norm_bias", "attention_bias", "embedding_dropout")},
        **dict.fromkeys(["attention_dropout", "attention_output_dropout"], ConfigKey("attention_dropout")),
        "activation": ConfigKey("hidden_activation"),
        "activation_dropout": ConfigKey("mlp_dropout"),
        "ffn_bias": ConfigKey("mlp_bias"),
        "pre_norm": True,
        "gated": True,
    },
    head_settings={
        "words": {**_MODERNBERT_HEAD, "output_bias": ConfigKey("decoder_bias")},
        **{
            name: {**_MODERNBERT_TASK_HEAD, "pooling": ConfigKey("classifier_pooling")}
            for name in ("classes", "choices")
        },
        **dict.fromkeys(["tags", "answers"], _MODERNBERT_TASK_HEAD),
    },
    encoder_modules={
        **_ENTITY_MODULES,
        "embeddings.words": ("embeddings.tok_embeddings",),
        "embeddings.norm": ("embeddings.norm",),
        "layers.{}.qkv": ("layers.{}.attn.Wqkv",),
        "layers.{}.attention_out": ("layers.{}.attn.Wo",),
        "layers.{}.attention_norm": ("layers.{}.attn_norm",),
        "layers.{}.ffn_in": ("layers.{}.mlp.Wi",),
        "layers.{}.ffn_out": ("layers.{}.mlp.Wo",),
        "layers.{}.ffn_norm": ("layers.{}.mlp_norm",),
        "final_norm": ("final_norm",),
    },
    head_modules={
        "words": _build_head_modules("decoder", "head.dense", "head.norm"),
        **dict.fromkeys(
            ["classes", "choices", "tags", "answers"], _build_head_modules("classifier", "head.dense", "head.norm")
        ),
    },
    decoder_module="decoder",
    uses_rotary_positions=True,
    supports_tokenizer_class=False,
    preset=Preset(
        "modern",
        {"classifier_pooling": "mean"},
        ffn_ratio=1.5,
        size_overrides={
            **{size: {"attention_bias": True} for size in ("tiny", "mini", "small")},  # for initialize_local_attention
            "base": {"num_hidden_layers": 22, "intermediate_size": 1152},
            "large": {"num_hidden_layers": 28, "intermediate_size": 2624},
        },
    ),
)

# By `model_type`. Any other encoder runs in `TransformersAdapter`.
ARCHITECTURES = {
    "bert": replace(BERT, preset=Preset("bert")),
    "ernie": _ERNIE,
    "roberta": replace(_ROBERTA, preset=Preset("roberta", {"type_vocab_size": 1, "layer_norm_eps": 1e-5})),
    "xlm-roberta": replace(_ROBERTA, class_prefix="XLMRoberta"),
    "camembert": replace(_ROBERTA, class_prefix="Camembert"),
    "data2vec-text": replace(
        _ROBERTA,
        class_prefix="Data2VecText",
        tensor_prefix="data2vec_text.",
        head_modules=_ROBERTA.head_modules
        | {"choices": _build_head_modules("classifier", "data2vec_text.pooler.dense")},
    ),
    "electra": _ELECTRA,
    "distilbert": _DISTILBERT,
    "modernbert": _MODERNBERT,
}
