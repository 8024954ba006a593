"""Normalizes texts to one form, so that equivalent texts measure alike and keywords match as literals."""

import re
import string
import unicodedata
from functools import lru_cache

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words; Hangul appends particles to words.
_SPACELESS_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
)
_PUNCTUATION_RANGES = (
    "\x80-\xbf×÷،؛؟۔।॥\u2000-\u2bff\u2e00-\u2e7f\u3000-\u3004\u3008-\u3020・\ufe00-\ufe6f\ufeff"
    "\U0001f000-\U0001faff"
)
_WORD_BYTES = (string.ascii_letters + string.digits + "_").encode() + bytes(range(0x80, 0x100))
_WORD_TRANSLATION = bytes(byte if byte in _WORD_BYTES else 0x20 for byte in range(256)).lower()

SPACELESS_SCRIPT = re.compile(f"([{_SPACELESS_RANGES}]+)")
SEPARATOR = re.compile(f"[{_PUNCTUATION_RANGES}\x00-/:-@\\[-^`{{-\x7f]")
_NON_ASCII_SEPARATOR = re.compile(f"[{_PUNCTUATION_RANGES}]")
# Most text is ASCII with a few curly quotes or accents, so only the non-ASCII spans are normalized.
# Spans and accent sequences have a bounded length, because normalization is quadratic in the number
# of consecutive combining marks.
_NON_ASCII_SPAN = re.compile(r"([^\x00-\x7f][^a-zA-Z\x00]{0,255})")
_COMBINING_ACCENT = re.compile("[\u0300-\u036f]")
_DECOMPOSED_LETTER = re.compile(f"[a-zA-Z]{_COMBINING_ACCENT.pattern}{{1,8}}")
# NFKC can expand a character 18 times, so a longer text gets only NFC. The matcher applies NFKC regardless.
_MAX_COMPATIBILITY_CHARS = 65_536
_MAX_CACHED_SPAN_CHARS = 12  # a few curly quotes or dashes, which recur across texts
_NO_BREAK_SPACES = ("\xa0", "\u2007", "\u202f")


def normalize_form(text: str) -> str:
    """Return `text` in NFKC, with plain spaces and LF line ends."""
    if text.isascii():
        return _normalize_line_ends(text) if "\r" in text else text
    if len(text) > _MAX_COMPATIBILITY_CHARS:
        return normalize_canonical_form(text)
    return _normalize_line_ends(_apply_nfkc(text))


def normalize_canonical_form(text: str) -> str:
    """Return `text` in NFC, with plain spaces and LF line ends."""
    for space in _NO_BREAK_SPACES:
        text = text.replace(space, " ")
    return _normalize_line_ends(unicodedata.normalize("NFC", text))


def _normalize_line_ends(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\x85", "\n").replace("\u2028", "\n").replace("\u2029", "\n")


def _apply_nfkc(text: str) -> str:
    if unicodedata.is_normalized("NFKC", text):
        return text
    # Equivalent to NFKC, and much faster for Chinese.
    return unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text))


def encode_for_matching(text: str) -> tuple[bytes, bytes]:
    """Normalize the non-ASCII spans of `text`, and return two UTF-8 encodings of the result.

    The first is the input for patterns. The second is the input for `to_word_sequence`: it has `.` for
    each non-ASCII separator, and around each run of a script that is written without spaces.
    """
    if text.isascii():
        data = text.encode()
        return data, data
    segments = _NON_ASCII_SPAN.split(text)
    spans = "\0".join(segments[1::2])  # one call for all spans is faster than one call per span
    if _COMBINING_ACCENT.search(spans):
        # The ASCII base letter is outside the span of its accent, so compose the two first.
        composed = _DECOMPOSED_LETTER.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)
        segments = _NON_ASCII_SPAN.split(composed)
        spans = "\0".join(segments[1::2])
    is_short = len(spans) <= _MAX_CACHED_SPAN_CHARS
    normalized, separated = _normalize_short_spans(spans) if is_short else _normalize_spans(spans)
    segments[1::2] = normalized.split("\0")
    pattern_input = "".join(segments).encode()
    if separated == normalized:
        return pattern_input, pattern_input
    segments[1::2] = separated.split("\0")
    return pattern_input, "".join(segments).encode()


def _normalize_spans(spans: str) -> tuple[str, str]:
    normalized = normalize_text(spans)
    return normalized, ".".join(SPACELESS_SCRIPT.split(_NON_ASCII_SEPARATOR.sub(".", normalized)))


_normalize_short_spans = lru_cache(maxsize=1024)(_normalize_spans)


def to_word_sequence(data: bytes) -> bytes:
    """Lowercase `data`, replace each separator with a space, and add a space at each end."""
    return b" " + data.translate(_WORD_TRANSLATION) + b" "


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding, and replace curly apostrophes with ASCII ones."""
    return _apply_nfkc(text).casefold().replace("’", "'")
