"""Token estimates and numeric features of a text."""

import re
import string

from router.events.decision import TextFeatures

_SAMPLE_CHARS = 512  # from each end of the text
_CLOSING_BYTES = 64

# UTF-8 lead bytes E3 to ED encode U+3000 to U+DFFF, which covers kana, Han and Hangul.
_NON_CJK_LEAD_BYTES = bytes(byte for byte in range(256) if not 0xE3 <= byte <= 0xED)
_CODE_FENCES = {"```": re.compile("```+"), "~~~": re.compile(r"(?m)^~~~+")}

# Most bytes are lowercase letters or UTF-8 continuation bytes. Deleting them first speeds up counting.
_IGNORED_BYTES = string.ascii_lowercase.encode() + bytes(range(0x80, 0xC0))
_SPACE = ord(" ")
_NEWLINE = ord("\n")
_PERIOD = ord(".")
_COMMA = ord(",")
_COLON = ord(":")
_DIGIT = ord("0")
_UPPERCASE = ord("A")
_OPERATOR = ord("=")
_QUOTE = ord('"')
_NON_ASCII = ord("u")
# The members of each class are translated to its key, so that one `bytes.count` call counts the class.
_BYTE_CLASSES = {
    _DIGIT: string.digits.encode(),
    _UPPERCASE: string.ascii_uppercase.encode(),
    _OPERATOR: b"=+*/^<>%\\|&",
    _QUOTE: b"\"'",
    _NON_ASCII: bytes(range(0xC0, 0x100)),
}
_BYTE_TO_CLASS = bytes.maketrans(
    b"".join(_BYTE_CLASSES.values()),
    b"".join(bytes([key]) * len(members) for key, members in _BYTE_CLASSES.items()),
)
_NON_DIGIT_BYTES = bytes(byte for byte in range(256) if byte not in _BYTE_CLASSES[_DIGIT])


def count_quarter_tokens(text: str) -> int:
    """Return four times the estimated token count, so that many texts can be summed before rounding.

    A CJK character counts as one token, and any other character as a quarter of a token.
    """
    if text.isascii():
        return len(text)
    return len(text) + 3 * len(text.encode().translate(None, _NON_CJK_LEAD_BYTES))


def truncate_middle(text: str, max_chars_per_end: int) -> str:
    """Keep at most `max_chars_per_end` characters at each end of `text`, cutting at a space if possible."""
    if len(text) <= 2 * max_chars_per_end:
        return text
    head = text[:max_chars_per_end].rsplit(" ", 1)[0]
    tail = text[-max_chars_per_end:].split(" ", 1)[-1]
    return f"{head}\n{tail}"


def set_text_features(features: TextFeatures, text: str) -> None:
    sample = truncate_middle(text, _SAMPLE_CHARS)
    sample_bytes = sample.encode()
    count_class = sample_bytes.translate(_BYTE_TO_CLASS, _IGNORED_BYTES).count
    line_count = count_class(_NEWLINE) + 1
    word_count = count_class(_SPACE) + line_count
    sample_length = len(sample)
    features["chars"] = len(text)
    features["tokens"] = (count_quarter_tokens(text) + 3) // 4
    features["questions"] = text.count("?") + text.count("？") if "?" in text or "？" in text else 0
    features["code_blocks"] = _count_code_blocks(text) if "`" in text or "~" in text else 0
    features["words"] = word_count
    features["lines"] = line_count
    features["periods"] = count_class(_PERIOD)
    features["commas"] = count_class(_COMMA)
    features["colons"] = count_class(_COLON)
    features["digits"] = count_class(_DIGIT)
    features["closing_digits"] = len(sample_bytes[-_CLOSING_BYTES:].translate(None, _NON_DIGIT_BYTES))
    features["capitals"] = count_class(_UPPERCASE)
    features["operators"] = count_class(_OPERATOR)
    features["quotes"] = count_class(_QUOTE)
    features["word_length"] = 10 * sample_length // word_count / 10
    features["non_ascii_share"] = (
        0.0 if sample.isascii() else 100 * count_class(_NON_ASCII) // sample_length / 100
    )


def _count_code_blocks(text: str) -> int:
    return sum(len(fence.findall(text)) // 2 for marker, fence in _CODE_FENCES.items() if marker in text)
