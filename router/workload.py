"""Derives a workload name from a request's system prompt and tools, for callers that send none."""

import re
from collections.abc import Sequence
from functools import lru_cache

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

_SCANNED_CHARS = 1024
# Counted after dates and numbers are removed, so that their length does not move the end.
_HASHED_CHARS = 256
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")

# A token with a digit: a number, an ordinal, a time, a UUID or a hexadecimal id. Then CJK weekdays.
_VARIABLE_TEXT = re.compile(
    r"(?<![a-z0-])[a-z-]*+0[a-z0-]*|(?:星期|周|週|礼拜)\w|\w(?:曜日|요일)|[上下]午|午[前後]"
)
_WORD = re.compile(r"[^\W\d_]+")
_DATE_WORDS = frozenset(
    """
    am pm
    january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec
    monday tuesday wednesday thursday friday saturday sunday mon tue tues wed thu thur thurs fri sat sun
    enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre
    lunes martes miércoles jueves viernes sábado domingo
    janvier février mars avril mai juin juillet août septembre octobre novembre décembre
    lundi mardi mercredi jeudi vendredi samedi dimanche
    januar februar märz juni juli oktober dezember
    montag dienstag mittwoch donnerstag freitag samstag sonntag
    janeiro fevereiro março maio junho julho setembro outubro novembro dezembro
    segunda terça quarta quinta sexta feira
    января февраля марта апреля мая июня июля августа сентября октября ноября декабря
    понедельник вторник среда четверг пятница суббота воскресенье
    """.split()
)


def derive_workload(system_texts: Sequence[str], tool_names: Sequence[str]) -> str | None:
    """Hash the start of the system prompt, without dates and numbers, and the set of tool names.

    Returns None if there are neither. Stores and policies key on the result, so it must not change.
    """
    head = ""
    for text in system_texts:
        head += text[:_SCANNED_CHARS] + " "
        if len(head) > _SCANNED_CHARS:
            break
    tools_hash = xxh3_64_intdigest("\0".join(sorted(set(tool_names))).encode()) if tool_names else None
    return _hash_workload(head[:_SCANNED_CHARS], tools_hash)


@lru_cache(maxsize=256)
def _hash_workload(head: str, tools_hash: int | None) -> str | None:
    if tools_hash is None and not head.strip():
        return None
    # Equal digits make prompts that differ only in a timestamp share a cache entry.
    prompt_key = _normalize_prompt(head.encode().translate(_DIGITS_TO_ZERO))
    return "auto-" + xxh3_64_hexdigest(f"{prompt_key}\0{tools_hash}".encode())[:12]


@lru_cache(maxsize=1024)
def _normalize_prompt(head: bytes) -> str:
    words = _WORD.findall(_VARIABLE_TEXT.sub(" ", head.decode().casefold()))
    return " ".join([word for word in words if word not in _DATE_WORDS])[:_HASHED_CHARS]
