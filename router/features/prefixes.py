"""Finds a mode prefix at the start of the user's request."""

import re
from collections.abc import Collection, Iterable
from typing import get_args

from router.policy.rules import PrefixForm


def compile_prefix_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern for a mode prefix and the whitespace after it, with one group per `PrefixForm`."""
    word = f"((?ai:{'|'.join(words)}))"
    # The `(?!\()` lookahead excludes a Markdown link such as `[deep](https://...)`.
    return re.compile(rf"(?:/{word}(?!\S)|\[{word}\](?!\()|{word}\s(?ai:mode):)\s*")


class PrefixFinder:
    def __init__(self, pattern: re.Pattern[str], forms: Collection[PrefixForm]) -> None:
        self._pattern = pattern
        self._groups = {group for group, form in enumerate(get_args(PrefixForm), 1) if form in forms}

    def match_prefix(self, text: str) -> re.Match[str] | None:
        """Return the prefix that starts `text`, if its form is enabled and a question follows it."""
        match = self._pattern.match(text)
        return match if match and match.lastindex in self._groups and match.end() < len(text) else None

    def locate_prefix(self, original: str, normalized: str, start: int) -> re.Match[str] | None:
        """Return the match in `original` that corresponds to the prefix at `start` in `normalized`.

        Normalization moves offsets, but preserves the order of the matches. The result is None if it created
        a match, for example from full-width letters.
        """
        if original == normalized:
            return self._pattern.match(normalized, start)
        matches = zip(self._pattern.finditer(original), self._pattern.finditer(normalized), strict=False)
        for original_match, match in matches:
            if original_match.groups() != match.groups():
                break
            if match.start() == start:
                return original_match
        return None
