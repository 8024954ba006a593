"""Separates a routine instruction, such as "translate this", from the text that it applies to."""

import re
from functools import cache

from router.features.matcher import Matcher, get_matcher
from router.features.patterns import MAX_MATCHES, Regex, compile_alternatives
from router.policy.base import WordList, flatten_words
from router.policy.rules import Chores

# The key of the chore keywords in the policy's matcher. The extractor removes it before it logs the counts.
CHORE_LIST_NAME = "\0chores"

_MAX_INSTRUCTION_CHARS = 400
_MAX_HEADING_CHARS = 100
_STEP_CHARS = 16  # a word that introduces a further step is this close to the start of its line
_QUOTATION_PATTERNS = (
    r"(?s)```.*?```",
    r'(?s)""".*?"""',
    r"(?s)<[a-z][\w-]*(?: [^<>]*)?>.*</[a-z][\w-]*>",
    r"(?m)(?:^>.*\n?)+",
    r'"[^"]+"',
    r"(?:^|[\s:])'.+'\B",
    r"“[^”]+”|„[^“”]+[“”]|«[^»]+»|»[^«]+«|‘.+’|「[^」]+」|『[^』]+』",
)
# A colon in a time or a URL does not end an instruction.
_INSTRUCTION_END = re.compile(r":(?![\d/])| [-–—] |\n\n?|(?<=。)")


class ChoreSplitter:
    """`matcher` has the policy's word lists, and the chore keywords under `CHORE_LIST_NAME`."""

    def __init__(self, rules: Chores, references: tuple[str, ...], matcher: Matcher) -> None:
        self._suppressors = frozenset(rules.unless)
        self._policy_matcher = matcher
        self._matcher = get_matcher(
            (
                WordList("references", references),
                WordList("exceptions", flatten_words(rules.exceptions)),
                WordList("next_steps", flatten_words(rules.next_steps)),
            )
        )

    def find_instruction(self, text: str) -> str | None:
        """Return `text` without the material that it quotes, or None if it is not a chore on quoted text."""
        data, quotation_count = _get_quotation_regex().subn(b" ", text.encode(), MAX_MATCHES)
        unquoted: str = data.decode(errors="ignore").strip()
        instruction = self._find_leading_instruction(unquoted) or self._find_trailing_instruction(unquoted)
        if instruction is None and quotation_count and len(unquoted) <= _MAX_INSTRUCTION_CHARS:
            instruction = unquoted
        return instruction if instruction and self._is_chore(instruction) else None

    def _find_leading_instruction(self, text: str) -> str | None:
        """Find an instruction that precedes undelimited material, and any further step in the material."""
        end = _INSTRUCTION_END.search(text, 0, _MAX_INSTRUCTION_CHARS)
        if end is None or not (material := text[end.end() :].strip()):
            return None
        instruction = text[: end.start()]
        # A sentence can end for other reasons, so it must point to the material or be a short paragraph.
        is_heading = end[0] == "\n\n" and len(instruction) <= _MAX_HEADING_CHARS
        is_introduction = bool(end[0].strip()) or is_heading or self._has_word("references", instruction)
        if not (is_introduction and self._is_chore(instruction)):
            return None
        lines = (material.partition("\n")[0], material.rpartition("\n")[2])
        steps = [line for line in dict.fromkeys(lines) if self._has_word("next_steps", line[:_STEP_CHARS])]
        return "\n".join([instruction, *steps])

    def _find_trailing_instruction(self, text: str) -> str | None:
        material, _, instruction = text.rpartition("\n")
        if not material or len(instruction) > _MAX_INSTRUCTION_CHARS or not self._is_chore(instruction):
            return None
        matches = self._matcher.count_matches(instruction)
        return instruction if "references" in matches and "next_steps" not in matches else None

    def _is_chore(self, instruction: str) -> bool:
        matches = self._policy_matcher.count_matches(instruction)
        is_routine = CHORE_LIST_NAME in matches and self._suppressors.isdisjoint(matches)
        return is_routine and not self._has_word("exceptions", instruction)

    def _has_word(self, list_name: str, text: str) -> bool:
        return list_name in self._matcher.count_matches(text)


@cache
def _get_quotation_regex() -> Regex:
    return compile_alternatives(_QUOTATION_PATTERNS)
