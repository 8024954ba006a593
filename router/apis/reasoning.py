"""Decides which reasoning blocks of a conversation a model can read."""

from router.apis.profiles import Profile, get_profile
from router.events.decision import Constraints, Decision


def can_read_reasoning(profile: Profile, constraints: Constraints, vendor: str, is_signed: bool) -> bool:
    """Return whether a model can read a block in the format of `vendor`. If that is unknown, it can."""
    if (current_model := constraints.get("current_model")) and profile.provider:
        is_same_vendor = profile.vendor is not None and profile.vendor == get_profile(current_model).vendor
        if constraints["reasoning_provider"] not in ("", profile.provider) and not is_same_vendor:
            return False
    # Gemini signs only some parts of a turn.
    return not profile.verifies_reasoning or (vendor == profile.vendor and (is_signed or vendor == "gemini"))


def is_provider_change(profile: Profile, decision: Decision) -> bool:
    """Return whether another vendor's model wrote the conversation's tool calls, as far as that is known."""
    constraints = decision["constraints"]
    if previous_model := constraints.get("current_model"):
        return get_profile(previous_model).vendor != profile.vendor
    if "reasoning_provider" in constraints:
        return constraints["reasoning_provider"] != profile.vendor
    return get_profile(decision["model"] or "").vendor != profile.vendor
