"""Making a handler's log line safe to store and to show, whatever it holds."""

import json
from typing import Any

from fanout_core.model.encoding import LINE_LIMIT, encode, storable
from fanout_core.model.masking import mask


def text_of(value: object, limit: int = LINE_LIMIT) -> str:
    try:
        return storable(str(value), limit)
    except Exception:
        return f"<{type(value).__name__}>"


def safe_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON values stay as they are and the rest become text, within 7,000 bytes for all. Credentials are masked."""
    safe: dict[str, Any] = {}
    room = LINE_LIMIT
    for name, value in fields.items():
        name = storable(name, 200)
        room -= len(name.encode()) + 4
        if room <= 0:
            break
        try:
            text = encode(value, room, name)
            safe[name] = json.loads(text)
        except Exception:
            text = safe[name] = text_of(value, room)
        room -= len(text.encode())
    masked: dict[str, Any] = mask(safe)
    return masked
