"""Edits a shallow copy of a request body without changing the request, and logs each edit."""

from typing import Any

type Path = tuple[str, ...]

# Holds prompt text, which a decision may carry only in `request`.
_UNRECORDED_PATHS = (("prediction",),)


class BodyEditor:
    __slots__ = ("body", "changes", "originals")

    def __init__(self, body: dict[str, Any]) -> None:
        self.body = body
        self.changes: list[str] = []
        self.originals: dict[str, Any] = {}  # by dotted path; None if the parameter was absent

    def get_value(self, path: Path) -> Any:
        value: Any = self.body
        for key in path:
            if type(value) is not dict:
                return None
            value = value.get(key)
        return value

    def set_value(self, path: Path, value: Any) -> None:
        if self.get_value(path) != value:
            self._record_original(path)
            self.write_value(path, value)
            self.changes.append(f"set {'.'.join(path)}")

    def drop_value(self, path: Path) -> None:
        """Remove the parameter at `path`. Removing a null is not logged, because null means absent."""
        if self.get_value(path) is not None:
            self._record_original(path)
            self.write_value(path, None)
            self.changes.append(f"dropped {'.'.join(path)}")
        elif len(path) == 1:
            self.body.pop(path[0], None)

    def rename_key(self, old_key: str, new_key: str) -> None:
        self._record_original((old_key,))
        self._record_original((new_key,))
        self.body[new_key] = self.body.pop(old_key)
        self.changes.append(f"renamed {old_key} to {new_key}")

    def replace_messages(self, key: str, old: list[Any], new: list[Any], change: str) -> None:
        """Set `key` to `new` and log `change`, unless `new` equals `old`."""
        if new != old:
            self.body[key] = new
            self.changes.append(change)

    def write_value(self, path: Path, value: Any) -> None:
        """Set the parameter at `path`, or remove it if `value` is None, without logging the edit."""
        parent = self.body
        for key in path[:-1]:
            child = parent.get(key)
            parent[key] = dict(child) if type(child) is dict else {}
            parent = parent[key]
        if value is None:
            parent.pop(path[-1], None)
        else:
            parent[path[-1]] = value

    def _record_original(self, path: Path) -> None:
        if path not in _UNRECORDED_PATHS:
            self.originals.setdefault(".".join(path), self.get_value(path))
