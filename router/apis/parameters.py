"""Drops or replaces the parameters that a model rejects, in any API."""

from router.apis.adapter import Adapter
from router.apis.editor import BodyEditor
from router.apis.profiles import Profile
from router.apis.values import get_object

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def adapt_parameters(editor: BodyEditor, adapter: Adapter, profile: Profile) -> None:
    body = editor.body
    effort = _adapt_effort(editor, adapter, profile) or profile.default_effort
    is_reasoning = effort not in (None, "none") if profile.default_effort else _has_thinking(editor)
    dropped = profile.dropped + profile.dropped_with_reasoning if is_reasoning else profile.dropped
    for path in adapter.find_paths(body, dropped):
        editor.drop_value(path)
    if "stop" in body and "stop" in profile.unsupported and not body["stop"]:
        editor.drop_value(("stop",))
    path = adapter.get_path(body, "temperature")
    if type(temperature := editor.get_value(path)) in (int, float):
        if profile.max_temperature and temperature > profile.max_temperature:
            editor.set_value(path, profile.max_temperature)
        if not profile.accepts_temperature_with_top_p:
            editor.drop_value(adapter.get_path(body, "top_p"))


def _has_thinking(editor: BodyEditor) -> bool:
    return get_object(editor.body, "thinking").get("type") not in (None, "disabled")


def _adapt_effort(editor: BodyEditor, adapter: Adapter, profile: Profile) -> str | None:
    """Replace a reasoning effort that the model rejects with the nearest one, and return the result."""
    path = adapter.get_path(editor.body, "effort")
    requested = editor.get_value(path)
    if type(requested) is not str:
        return None
    effort = requested.lower()
    if profile.efforts is None or effort in profile.efforts:
        return effort
    if not profile.efforts or effort not in _EFFORTS:
        editor.drop_value(path)
        return None
    rank = _EFFORTS.index(effort)
    # A tie goes to the higher effort, so that `minimal` does not turn reasoning off.
    nearest = min(reversed(profile.efforts), key=lambda name: abs(_EFFORTS.index(name) - rank))
    editor.set_value(path, nearest.upper() if requested.isupper() else nearest)
    return nearest
