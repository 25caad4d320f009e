"""Detects and splits label cells that join several class names, such as `sport|politics`."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from clozekit.text.label_names import match_label_names


class LabelSeparator(NamedTuple):
    pattern: re.Pattern[str]
    is_common_in_names: bool = False  # if so, it separates only names that all occur alone

    def split_names(self, text: str) -> list[str]:
        text = text.strip()
        text = text[1:-1] if text[:1] + text[-1:] in ("[]", "{}") else text
        return [name.strip() for name in self.pattern.split(text) if name.strip()]

    def occurs_in(self, text: str) -> bool:
        return len(self.split_names(text)) > 1

    def separates_classes(self, texts: Collection[str]) -> bool:
        """Return whether most joined names also occur in another label set. If not, "Food, drink" is one class."""
        label_sets = {frozenset(self.split_names(text)) for text in texts}
        set_counts = Counter(name for label_set in label_sets for name in label_set)
        joined_names = {name for label_set in label_sets if len(label_set) > 1 for name in label_set}
        if self.is_common_in_names and not all(frozenset({name}) in label_sets for name in joined_names):
            return False
        recurring_count = sum(set_counts[name] > 1 for name in joined_names)
        return 2 * recurring_count > len(joined_names) and not self._precedes_qualifiers(texts)

    def _precedes_qualifiers(self, texts: Collection[str]) -> bool:
        """Return whether each later name is a qualifier, as in "Yes, partly": it never occurs first or alone."""
        name_lists = list(map(self.split_names, texts))
        has_long_list = any(len(names) > 2 and " " not in text for text, names in zip(texts, name_lists, strict=True))
        if has_long_list or any(re.search(r"[|\[{]", text) for text in texts):
            return False
        later_names = {name for names in name_lists for name in names[1:]}
        return later_names.isdisjoint(names[0] for names in name_lists if names)


_ANY_PUNCTUATION = LabelSeparator(re.compile("[|;,]"))
_BAR_OR_SEMICOLON = LabelSeparator(re.compile("[|;]"))
NUMBER_SIGN = LabelSeparator(re.compile(r"(?<=\S)#(?=[^#\s])"))  # doccano's CSV export. `C#` and `#news` are names
_OTHER_SEPARATORS = (
    NUMBER_SIGN,
    LabelSeparator(re.compile("[、，；｜]")),
    LabelSeparator(re.compile(r"\s+"), is_common_in_names=True),
)


def select_separator(texts: Collection[str], model_labels: Collection[str]) -> LabelSeparator:
    """Return the separator that yields the most model labels or, without a model, one that separates classes."""
    # In `Food, drink|Sport`, the comma is part of a name.
    has_commas_in_names = any("," in text and _BAR_OR_SEMICOLON.occurs_in(text) for text in texts)
    default = _BAR_OR_SEMICOLON if has_commas_in_names else _ANY_PUNCTUATION
    if model_labels:
        candidates = (default, _ANY_PUNCTUATION, _BAR_OR_SEMICOLON, *_OTHER_SEPARATORS)
        return min(candidates, key=lambda separator: _count_unknown_names(separator, texts, model_labels))
    detected_separators = (
        separator for separator in (default, *_OTHER_SEPARATORS) if separator.separates_classes(texts)
    )
    used_separators = (separator for separator in (default, NUMBER_SIGN) if any(map(separator.occurs_in, texts)))
    return next(chain(detected_separators, used_separators), default)


def _count_unknown_names(separator: LabelSeparator, texts: Collection[str], model_labels: Collection[str]) -> int:
    names = {name for text in texts for name in separator.split_names(text)}
    return len(set(match_label_names(names, model_labels).values()).difference(model_labels))
