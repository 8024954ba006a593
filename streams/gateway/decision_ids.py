"""Decision ids that identify their tenant, so that any gateway can authorize a rating without state.

An id is a random nonce and a hash of the nonce and the tenant. The hash needs no secret: a caller can
compute new ids for its own tenant, but an existing id is valid for exactly one tenant.
"""

import hashlib
import os

_NONCE_CHARS = 24
_TAG_BYTES = 8


def create_decision_id(tenant: str) -> str:
    return _append_tag(os.urandom(_NONCE_CHARS // 2).hex(), tenant)


def is_decision_of_tenant(decision_id: str, tenant: str) -> bool:
    return decision_id == _append_tag(decision_id[:_NONCE_CHARS], tenant)


def _append_tag(nonce: str, tenant: str) -> str:
    return nonce + hashlib.blake2b(f"{nonce}{tenant}".encode(), digest_size=_TAG_BYTES).hexdigest()
