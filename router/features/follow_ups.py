"""Detects a turn that continues an earlier one, or approves the assistant's plan."""

import re

from router.features.matcher import get_matcher
from router.features.normalization import SPACELESS_SCRIPT, normalize_text
from router.features.text import count_quarter_tokens, truncate_middle
from router.policy.base import flatten_words
from router.policy.rules import FollowUps

_QUESTION_MARK = re.compile("[?？؟]")
_SINGLE_WORD = re.compile(r"\W*[^\W\d]+\W*")
_MAX_SINGLE_WORD_TOKENS = 4  # in a script without spaces, `_SINGLE_WORD` also matches a full sentence
_PLAN_WINDOW_CHARS = 512
# An assistant is more verbose than a user, so only this much of each end of its plan is measured.
_PLAN_SAMPLE_CHARS = 120
_OFFER_WINDOW_CHARS = 240
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s|[。\n]")


class FollowUpDetector:
    def __init__(self, rules: FollowUps) -> None:
        self._rules = rules
        self._matcher = get_matcher(rules.build_word_lists())
        self._link_pattern = _compile_leading_word_pattern(flatten_words(rules.links))

    def is_follow_up(self, text: str) -> bool:
        rules = self._rules
        if len(text) > 4 * rules.max_tokens:  # fast path: every character is at least a quarter token
            return False
        token_count = count_quarter_tokens(text) / 4
        if token_count > rules.max_tokens:
            return False
        matches = self._matcher.count_matches(text)
        if "openers" in matches:
            return False
        if "cues" in matches:
            return True
        if "closers" in matches:
            return False
        if self._link_pattern.match(normalize_text(text)):
            return True
        is_question = _QUESTION_MARK.search(text)
        if "approvals" in matches and not is_question and token_count <= 2 * rules.bare_tokens:
            return True
        if token_count > rules.bare_tokens:
            return False
        # In any language, a short statement or a one-word question ("why?") refers to the last answer.
        if not is_question:
            return True
        return token_count <= _MAX_SINGLE_WORD_TOKENS and _SINGLE_WORD.fullmatch(text) is not None

    def is_approval(self, follow_up: str) -> bool:
        matches = self._matcher.count_matches(follow_up)
        return "approvals" in matches and "refusals" not in matches and not _QUESTION_MARK.search(follow_up)

    def find_proposal(self, answer: str, approval: str) -> str:
        """Return the part of `answer` whose size reflects what `approval` agrees to, if there is one.

        That is a sample of a plan, or else the closing question.
        """
        window = truncate_middle(answer, _PLAN_WINDOW_CHARS)
        if "plans" in self._matcher.count_matches(f"{window}\n{approval}"):
            return truncate_middle(answer, _PLAN_SAMPLE_CHARS)
        sentences = _SENTENCE_END.split(answer[-_OFFER_WINDOW_CHARS:])
        return next(filter(_QUESTION_MARK.search, reversed(sentences)), "")


def _compile_leading_word_pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    alternatives = (
        re.escape(word) + ("" if SPACELESS_SCRIPT.search(word) else r"(?![\w'-])")
        for word in map(normalize_text, words)
    )
    return re.compile(rf"\W*(?:{'|'.join(alternatives) or '(?!)'})")  # `(?!)` never matches
