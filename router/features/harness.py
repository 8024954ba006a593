"""Separates the user's request from the text that a client, such as a coding agent, added to a message."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import chain, islice

from msgspec import Struct

from router.features.blocks import BLANK_BYTES, MASK, BlockFinder, may_have_blocks
from router.features.normalization import normalize_form
from router.features.patterns import (
    MAX_MATCHES,
    compile_alternatives,
    compile_pattern_set,
    compile_regex,
)
from router.policy.base import flatten_words
from router.policy.rules import ReadingRules

_SYSTEM_WINDOW_CHARS = 512
_TOOL_CALL_WINDOW_CHARS = 512

type Span = tuple[int, int]


class TurnKind(Enum):
    PLAIN = auto()  # the user's text, with any wrappers removed
    HOUSEKEEPING = auto()  # the client's own task, such as a title or a summary
    CHORE = auto()  # a routine task of the user's, without the text that it quotes
    PROPOSAL = auto()  # the assistant's text, which the user accepted
    TOOL_OUTPUT = auto()
    INJECTED = auto()  # has no text from the user


class Turn(Struct):
    """A parsed message."""

    kind: TurnKind
    text: str  # normalized
    start: int = 0  # the offset of `text` in the normalized message
    wrapper_count: int = 0
    position: int = 0  # in `Conversation.messages`; -1 if there is no user message
    is_marked: bool = False  # whether the client delimited the request
    is_tool_loop: bool = False  # whether the conversation ends with a tool result that this turn led to

    def reduce_to(self, kind: TurnKind, instruction: str) -> None:
        """Keep only `instruction`. The rest of the text counts as a wrapper."""
        self.kind = kind
        self.text = instruction
        self.wrapper_count += 1


class HarnessParser:
    """Applies the client patterns of `[reading]` to user messages."""

    def __init__(self, rules: ReadingRules) -> None:
        patterns_by_key = {
            key: flatten_words(getattr(rules, key))
            for key in ("requests", "wrappers", "injected", "tool_outputs", "housekeeping")
        }
        self._requests = [compile_regex(pattern, group_count=1) for pattern in patterns_by_key["requests"]]
        self._wrappers = compile_alternatives(patterns_by_key["wrappers"])
        self._housekeeping = compile_alternatives(patterns_by_key["housekeeping"])
        self._system_housekeeping = compile_alternatives(flatten_words(rules.system_housekeeping))
        self._match_system_head = lru_cache(maxsize=256)(self._match_system_head_uncached)
        self._find_tool_calls = compile_pattern_set(flatten_words(rules.tool_calls))
        self._block_finder = rules.blocks and BlockFinder(rules.blocks, flatten_words(rules.references))
        # One pass tests for all patterns; only those that match are then located.
        self._find_patterns = compile_pattern_set(list(chain.from_iterable(patterns_by_key.values())))
        self._keys = [key for key, patterns in patterns_by_key.items() for _ in patterns]

    def parse_message(
        self, parts: Sequence[str], is_trailing_message: bool = False, *, keep_parts: bool = False
    ) -> Turn:
        """Parse the text parts of a user message. A trailing one follows a user message or a tool result.

        With `keep_parts`, the `injected` and `tool_outputs` patterns are not applied.
        """
        text = parts[0] if len(parts) == 1 else "\n".join(parts)
        if not text.isascii() or "\r" in text:
            text = "\n".join(map(normalize_form, parts))
        data = text.encode()
        indices = self._find_patterns(data) or []
        if not indices and len(parts) == 1 and ("<" not in text or not may_have_blocks(text)):
            return Turn(TurnKind.PLAIN, text)
        if request_span := self._find_request(data, indices):
            start, end = request_span
            spans = [(0, start), (end, len(data)), *self._find_wrappers(data, start, end)]
        else:
            keys = {self._keys[index] for index in indices}
            spans = self._find_wrappers(data, 0, len(data)) if "wrappers" in keys else []
            if not keep_parts and self._find_injected_parts(parts, keys, spans):
                return Turn(TurnKind.TOOL_OUTPUT, "")
        masked = _mask_spans(data, spans)
        if self._block_finder and not request_span:
            blocks = self._block_finder.find_injected_blocks(masked, is_trailing_message)
            spans += [(block.start, block.end) for block in blocks]
            masked = _mask_spans(data, spans) if blocks else masked
        if not spans:
            return self._detect_housekeeping(Turn(TurnKind.PLAIN, text), indices)
        text = masked.decode(errors="ignore").strip()
        start = len(data[: len(masked) - len(masked.lstrip(BLANK_BYTES))].decode(errors="ignore"))
        turn = Turn(
            TurnKind.PLAIN if text else TurnKind.INJECTED,
            text,
            start,
            len(spans),
            is_marked=bool(request_span),
        )
        return self._detect_housekeeping(turn, self._find_pattern_indices(text.encode()))

    def find_system_housekeeping(self, system_texts: Sequence[str]) -> str | None:
        """Return the text of a housekeeping task that a system prompt starts with."""
        for text in system_texts[:MAX_MATCHES]:
            if instruction := self._match_system_head(text[:_SYSTEM_WINDOW_CHARS]):
                return instruction
        return None

    def ends_with_tool_call(self, assistant_texts: Sequence[str]) -> bool:
        """Return whether an assistant message calls a tool in its text, as models without tool support do."""
        if not assistant_texts:
            return False
        tail = normalize_form(assistant_texts[-1][-_TOOL_CALL_WINDOW_CHARS:]).rstrip()
        return bool(self._find_tool_calls(tail.encode()))

    def _match_system_head_uncached(self, head: str) -> str | None:
        match = self._system_housekeeping.search(normalize_form(head).lstrip().encode())
        return match[0].decode(errors="ignore") if match else None

    def _find_pattern_indices(self, data: bytes) -> list[int]:
        return self._find_patterns(data) or []

    def _find_request(self, data: bytes, indices: list[int]) -> Span | None:
        """Return the span of the last request that the client delimited."""
        spans = []
        for index in indices:
            position = 0
            for _ in range(MAX_MATCHES if index < len(self._requests) else 0):
                match = self._requests[index].search(data, position)
                if match is None or match.end(1) <= position:
                    break
                spans.append(match.span(1))
                position = match.end(1)
        return max(spans, default=None)

    def _find_wrappers(self, data: bytes, start: int, end: int) -> list[Span]:
        matches = islice(self._wrappers.finditer(data[start:end]), MAX_MATCHES)
        return [(start + match.start(), start + match.end()) for match in matches]

    def _find_injected_parts(self, parts: Sequence[str], keys: set[str], spans: list[Span]) -> bool:
        """Append the span of each injected part to `spans`. Return True at once if a part is tool output."""
        wrapper_starts = {start for start, _ in spans}  # a wrapper knows where the injected text ends
        start = 0
        for part in parts:
            data = normalize_form(part).encode()
            if len(parts) > 1:
                keys = {self._keys[index] for index in self._find_pattern_indices(data)}
            if "tool_outputs" in keys:
                return True
            if "injected" in keys and start not in wrapper_starts:
                spans.append((start, start + len(data)))
            start += len(data) + 1
        return False

    def _detect_housekeeping(self, turn: Turn, indices: list[int]) -> Turn:
        """Reduce a housekeeping call to the matched instruction, without what it quotes or lists."""
        has_match = any(self._keys[index] == "housekeeping" for index in indices)
        if has_match and (match := self._housekeeping.search(turn.text.encode())):
            turn.reduce_to(TurnKind.HOUSEKEEPING, match[0].decode(errors="ignore").strip())
        return turn


def get_harness_parser(rules: ReadingRules) -> HarnessParser:
    """Return a cached parser, so that policies with equal `rules` compile their patterns once."""
    return _build_parser(rules.model_dump_json(exclude={"window", "prefix_forms", "follow_ups", "chores"}))


@lru_cache(maxsize=256)
def _build_parser(rules_json: str) -> HarnessParser:
    return HarnessParser(ReadingRules.model_validate_json(rules_json))


def _mask_spans(data: bytes, spans: list[Span]) -> bytes:
    masked = bytearray(data)
    for start, end in spans:
        masked[start:end] = MASK * (end - start)
    return bytes(masked)
