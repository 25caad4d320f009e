"""From raw text in any language to a fine-tuned BERT-style model."""

from clozekit.api import (
    check,
    compare,
    convert,
    distill,
    evaluate,
    export,
    finetune,
    load,
    load_tokenizer,
    mine,
    predict,
    prepare,
    pretrain,
    run,
    serve,
    sweep,
    tokenizer,
)
from clozekit.errors import ClozekitError
from clozekit.schemas import results

__all__ = [
    "ClozekitError",
    "check",
    "compare",
    "convert",
    "distill",
    "evaluate",
    "export",
    "finetune",
    "load",
    "load_tokenizer",
    "mine",
    "predict",
    "prepare",
    "pretrain",
    "results",
    "run",
    "serve",
    "sweep",
    "tokenizer",
]
