"""Converts between answers and the records of the samples topic."""

from router.events.codec import encode_json
from router.events.sample import Sample, SampleAnswer
from streams.execution.answers import Answer
from streams.execution.attempt_tracker import Target
from streams.execution.comparison import format_answer
from streams.judge.transcript import read_transcript, shorten_text

_MIN_TEXT_CHARS = 64


def build_sample_answer(target: Target, answer: Answer) -> SampleAnswer:
    return {
        "model": target.route.model,
        "attempt": target.attempt_number,
        "shadow": target.outcome_fields.get("shadow", False),
        "text": format_answer(answer),
        "is_truncated": answer.is_truncated,
        "is_refusal": answer.is_refusal,
    }


def read_sample_answer(answer: SampleAnswer) -> Answer:
    return Answer(
        [answer["text"]],
        is_truncated=answer.get("is_truncated", False),
        is_refusal=answer.get("is_refusal", False),
    )


def fit_request(sample: Sample, max_bytes: int) -> Sample | None:
    """Return `sample` with a request of at most half of `max_bytes`, or None if that would lose media.

    The other half is for the answers, so that their size never decides whether a sample is published.
    """
    if len(encode_json(sample["request"])) <= max_bytes // 2:
        return sample
    transcript = read_transcript(sample["api"], sample["request"])
    if transcript is None or transcript.attachments:
        return None
    message = {"role": "user", "content": _fit_text(transcript.text, max_bytes // 2)}
    return {**sample, "api": "chat", "request": {"messages": [message]}}


def encode_sample(sample: Sample, max_bytes: int) -> bytes:
    """Encode a result of `fit_request`. If it exceeds `max_bytes`, its answers are shortened."""
    if len(value := encode_json(sample)) <= max_bytes:
        return value
    answers = sample["answers"]
    fixed_bytes = len(encode_json({**sample, "answers": [{**answer, "text": ""} for answer in answers]}))
    answer_bytes = (max_bytes - fixed_bytes) // len(answers)
    shortened = [{**answer, "text": _fit_text(answer["text"], answer_bytes)} for answer in answers]
    return encode_json({**sample, "answers": shortened})


def _fit_text(text: str, max_bytes: int) -> str:
    """Shorten `text` until its JSON has at most `max_bytes`."""
    max_chars = min(len(text), max_bytes)
    while (
        len(encode_json(shortened := shorten_text(text, max_chars))) > max_bytes
        and max_chars > _MIN_TEXT_CHARS
    ):
        max_chars //= 2
    return shortened
