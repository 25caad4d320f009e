"""The conventions of CoNLL variants that have numbered words and a fixed list of columns."""

import re
from collections.abc import Callable
from typing import NamedTuple


class ConllDialect(NamedTuple):
    columns: list[str]  # normalized names
    text_comment: re.Pattern[str]  # group 1 is the text of the next sentence
    has_space_after: Callable[[list[str]], bool]  # takes the cells of a word
    matches_row: Callable[[list[str]], bool] = lambda cells: True  # beyond the number of cells
    has_optional_spacing: bool = False  # if every word has a space after it, the file does not annotate spaces

    def matches_rows(self, rows: list[list[str]]) -> bool:
        return all(len(cells) == len(self.columns) and self.matches_row(cells) for cells in rows)


CONLL_U = ConllDialect(
    ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"],
    text_comment=re.compile(r"#\s*text\s*=\s*(.*)"),
    has_space_after=lambda cells: "SpaceAfter=No" not in cells[-1],
    has_optional_spacing=True,
)
