import pytest
from support.data_readers import read_records

from clozekit import ClozekitError
from clozekit.schemas.records import Span

TEXT = 'Ana vive en "Lima".'
MARKED_TEXT = '<e1>Ana</e1> vive en "<e2>Lima</e2>".'


def build_klue_entity(word, start, entity_type):
    return {"word": word, "start_idx": start, "end_idx": start + len(word) - 1, "type": entity_type}


@pytest.mark.parametrize(
    ("row", "types"),
    [
        (
            {
                "sentence": TEXT,
                "subject_entity": build_klue_entity("Ana", 0, "P"),
                "object_entity": str(build_klue_entity("Lima", 13, "L")),
            },
            "PL",
        ),
        ({"text": TEXT, "subject": {"start": 0, "end": 3, "type": "P"}, "object": [13, 17]}, ["P", ""]),
        ({"text": TEXT, "subject": "Ana", "subject_type": "P", "object": {"text": "Lima", "type": "L"}}, "PL"),
        ({"text": MARKED_TEXT}, ["", ""]),
        ({"text": '<e1>Ana </e1>vive en "<e2>Lima</e2>".'}, ["", ""]),
    ],
)
def test_argument_notations_yield_equal_spans(row, types):
    (record,) = read_records("relation", [row | {"label": "home"}])
    assert (record.text, record.label, record.group) == (TEXT, "home", TEXT)
    assert record.arguments == (Span(0, 3, types[0]), Span(13, 17, types[1]))
    (unlabelled_record,) = read_records("relation", [row], labelled=False)
    assert unlabelled_record._replace(marker_spans=()) == record._replace(label=None)


def test_semeval_format_is_parsed(write_file):
    content = f'\ufeff1\t"{MARKED_TEXT}"\r\nHome(e1,e2) \r\nComment:\r\n\r\n2\t"<e2>a</e2> <e1>b</e1>"\r\nOther\r\n'
    first, second = read_records("relation", write_file("a.TXT", content))
    assert (first.text, first.label, second.arguments) == (TEXT, "Home(e1,e2)", (Span(2, 3), Span(0, 1)))
    assert second.location.endswith("line 5")
    for content in (f'1\t"{MARKED_TEXT}"\n', f"{MARKED_TEXT}\n\n"):
        records = read_records("relation", write_file("a.txt", content), labelled=False)
        assert [record.arguments for record in records] == [first.arguments]
    with pytest.raises(ClozekitError, match="line 1: no relation follows"):
        read_records("relation", write_file("a.txt", f'1\t"{MARKED_TEXT}"\n'))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": TEXT}, "needs a subject and an object"),
        ({"text": "<e1>Ana</e1> <e2>va"}, "markers are incomplete"),
        ({"text": TEXT, "subject": "a", "object": "Lima"}, "more than once"),
        ({"text": TEXT, "subject": "Eva", "object": "Lima"}, "is not in the text"),
        ({"text": TEXT, "subject": build_klue_entity("Ana", 1, "P"), "object": "Lima"}, "'Ana' in the annotation"),
    ],
)
def test_invalid_arguments_are_rejected(row, message):
    with pytest.raises(ClozekitError, match=f"row 1 .*{message}"):
        read_records("relation", [row | {"label": "home"}])
