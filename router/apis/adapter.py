"""The interface of an API adapter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from router.apis.conversation import Conversation
from router.apis.editor import BodyEditor, Path
from router.apis.parts import find_text_key
from router.apis.profiles import Profile

# Takes the vendor whose format a reasoning block has, and whether the block is signed.
type ReasoningFilter = Callable[[str, bool], bool]

# Google documents this value for function calls that a Gemini model did not generate.
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"


class Adapter(ABC):
    """Reads the bodies of one API, and edits them for a model. No method changes a nested value in place."""

    content_key: ClassVar[str]
    # The parameters of profiles.toml that are not at the top level under their own name.
    parameter_paths: ClassVar[Mapping[str, Path]]

    @abstractmethod
    def read_body(self, body: Mapping[str, Any], conversation: Conversation) -> None:
        """Read the settings and the messages of `body`. Raises `BadEvent` if they cannot be read."""

    @abstractmethod
    def remove_reasoning(self, messages: list[Any], is_readable: ReasoningFilter) -> list[Any]:
        """Return `messages` without the reasoning blocks that `is_readable` rejects."""

    def add_placeholder_signatures(self, messages: list[Any]) -> list[Any]:
        """Return `messages` with `PLACEHOLDER_SIGNATURE` on the first tool call of each unsigned step."""
        return messages

    @abstractmethod
    def adapt_body(self, editor: BodyEditor, profile: Profile) -> None:
        """Apply the rules that only this API has."""

    def set_output_limit(self, editor: BodyEditor, profile: Profile, limit: int | None) -> None:
        """Make the output limit valid for the model, and set it to `limit` unless that is None."""
        path = self.get_path(editor.body, "output_limit")
        if limit is not None:
            editor.write_value(path, limit)
        elif editor.get_value(path) == 0:  # clients send 0 for no limit
            editor.drop_value(path)

    def get_path(self, body: Mapping[str, Any], parameter: str) -> Path:
        return self.parameter_paths.get(parameter) or (parameter,)

    def find_paths(self, body: Mapping[str, Any], parameters: Iterable[str]) -> list[Path]:
        """Return the paths of `parameters`. Those of absent parameters may be omitted."""
        return [
            self.get_path(body, name) for name in parameters if name in body or name in self.parameter_paths
        ]

    def list_messages(self, body: Mapping[str, Any]) -> list[Any]:
        """Return the messages of `body` as a list, whichever shorthand it uses."""
        content = body.get(self.content_key)
        return [self.build_user_message(content)] if type(content) is str else content or []

    def build_user_message(self, text: str) -> dict[str, Any]:
        return {"role": "user", "content": text}

    def remove_text(self, message: dict[str, Any], start: int, length: int) -> dict[str, Any]:
        """Return `message` without `length` characters from the offset `start` of `Message.text`."""
        key = "parts" if message.get("parts") and not message.get("content") else "content"
        content = message[key]
        if type(content) is str:
            return {**message, key: content[:start] + content[start + length :]}
        parts = []
        offset = 0
        for part in content:
            if text_key := find_text_key(part):
                text = part[text_key]
                remainder = text[: max(start - offset, 0)] + text[max(start + length - offset, 0) :]
                offset += len(text) + 1  # `Message.text` joins the parts with a newline
                if text and not remainder and len(content) > 1:
                    continue  # providers reject an empty text part
                part = {**part, text_key: remainder}
            parts.append(part)
        return {**message, key: parts}


def is_string_map(value: Any) -> bool:
    """Return whether `value` is valid as OpenAI's `metadata`."""
    return len(value) <= 16 and all(
        len(key) <= 64 and type(item) is str and len(item) <= 512 for key, item in value.items()
    )
