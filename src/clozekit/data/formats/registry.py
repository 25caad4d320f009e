"""Lists the file formats and row adapters."""

from clozekit.data.conll_dialects import CONLL_U
from clozekit.data.datasets import fewrel, klue, livedoor, rcqa, stockmark, tacred
from clozekit.data.formats import doccano, label_studio, label_studio_tables, prodigy, spacy, squad, word_rows
from clozekit.data.formats.base import Format, RowAdapter, StreamAdapter
from clozekit.data.formats.beir import BeirFormat
from clozekit.data.formats.brat import BratFormat
from clozekit.data.formats.class_directories import ClassDirectoryFormat
from clozekit.data.formats.conll import ConllFormat
from clozekit.data.formats.delimited import DelimitedFormat
from clozekit.data.formats.fasttext import FastTextFormat
from clozekit.data.formats.json import JsonFormat
from clozekit.data.formats.parquet import ParquetFormat
from clozekit.data.formats.plain_text import PlainTextFormat
from clozekit.data.formats.semeval import SemEvalFormat
from clozekit.data.formats.workbook import WorkbookFormat
from clozekit.data.input_file import ReadOptions

TABLE_SUFFIXES = (*DelimitedFormat.suffixes, *JsonFormat.suffixes, *WorkbookFormat.suffixes, *ParquetFormat.suffixes)

# The first format that can read a file is used, so formats that inspect the content follow the binary formats.
FORMATS = (
    ClassDirectoryFormat(TABLE_SUFFIXES),
    BeirFormat(),
    ParquetFormat(),
    WorkbookFormat(),
    spacy.DocBinFormat(),
    BratFormat(),
    ConllFormat(dialects=(CONLL_U, klue.CONLL_DIALECT)),
    SemEvalFormat(),
    FastTextFormat(),
    PlainTextFormat(),
    JsonFormat(),
    DelimitedFormat(),
)

# By annotation type, or None for all types. These apply to any file or Python object, before the row adapters.
STREAM_ADAPTERS: dict[str | None, tuple[StreamAdapter, ...]] = {
    None: (label_studio.convert_tasks, label_studio_tables.convert_annotation_rows),
    "classes": (doccano.convert_classes,),
    "relations": (tacred.convert_word_indices,),
    "tags": (spacy.select_annotations, word_rows.wrap_word_lists, word_rows.group_sentences),
}
# By annotation type. These apply in order to the rows of any file or Python object.
ROW_ADAPTERS: dict[str, tuple[RowAdapter, ...]] = {
    "answers": (rcqa.expand_documents, squad.flatten_questions),
    "classes": (spacy.expand_paragraphs,),
    "relations": (
        fewrel.expand_relations,
        fewrel.convert_arguments,
        doccano.expand_relations,
        prodigy.expand_relations,
        klue.convert_inclusive_ends,
    ),
    "tags": (spacy.expand_paragraphs, stockmark.group_by_article, klue.convert_inclusive_ends),
}
# These apply to the rows of directory formats, which have one document per file.
DOCUMENT_ADAPTERS: tuple[RowAdapter, ...] = (livedoor.remove_article_header,)


def select_formats(options: ReadOptions) -> list[Format]:
    schema, selection = options.schema, options.selection
    allows_plain_text = schema.allows_plain_text and (not selection.labelled or selection.needs_only_text)
    return [
        file_format
        for file_format in FORMATS
        if file_format.annotation_type in (None, *schema.annotation_types)
        and (allows_plain_text or not isinstance(file_format, PlainTextFormat))
    ]
