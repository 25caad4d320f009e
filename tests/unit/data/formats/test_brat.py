import pytest
from support.data_readers import get_span_texts, read_records

from clozekit import ClozekitError


@pytest.mark.parametrize(
    ("text", "start"), [("Hola\nAna Paz", 5), ("\ufeffHola\r\nAna Paz", 7), ("\ufeffHola\r\nAna Paz", 5)]
)
def test_entities_are_read_with_or_without_bom_and_crlf(tmp_path, write_file, text, start):
    write_file("a.txt", text)
    annotations = f"T2\tLAST {start + 4} {start + 7}\tPaz\r\nR1\tOf Arg1:T1 Arg2:T2\r\n#1\tAnnotatorNotes T1\tok\r\n"
    annotations += f"T1\tPER {start} {start + 3};{start + 4} {start + 7}\tAna Paz\r\n"
    (record,) = read_records("tag", write_file("a.ann", annotations))
    assert (get_span_texts(record), record.entities[0].start) == ([("Ana Paz", "PER"), ("Paz", "LAST")], start)
    assert read_records("tag", tmp_path) == [record]
    write_file("b.txt", "Ana")
    with pytest.raises(ClozekitError, match=r"b\.txt has no b\.ann"):
        read_records("tag", tmp_path)


def test_fragments_of_a_discontinuous_mention_are_separate_entities(write_file):
    write_file("a.txt", "left and right arm")
    (record,) = read_records("tag", write_file("a.ann", "T1\tPART 0 4;15 18\tleft arm\n"))
    assert get_span_texts(record) == [("left", "PART"), ("arm", "PART")]
