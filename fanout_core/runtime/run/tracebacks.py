"""The traceback that is stored with a failed run."""

import traceback

from fanout_core.model.encoding import storable

_SEPARATOR = "\x1etraceback\x1e"  # fanout.settle_one splits an error's payload here.
_LIMIT = 8000  # Bytes.
_PART_LIMIT = 1000  # For one frame or message, so that an exception that quotes a document leaves room for the frames.
_GAP = "\n[... cut ...]\n"


def with_traceback(text: str, error: BaseException) -> str:
    """The payload of an outcome whose error is `text`. The traceback starts in the job's own code."""
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("fanout_core."):
        frames = frames.tb_next
    try:
        parts = traceback.format_exception(type(error), error, frames)
    except Exception:
        return text
    whole = "".join(storable(part, _PART_LIMIT).rstrip("\n") + "\n" for part in parts).encode()
    if len(whole) > _LIMIT:
        # The first cause and the last frames tell the most.
        whole = whole[: _LIMIT // 4] + _GAP.encode() + whole[len(_GAP) - _LIMIT * 3 // 4 :]
    return text + _SEPARATOR + whole.decode(errors="ignore")


def without_traceback(payload: str) -> str:
    return payload.partition(_SEPARATOR)[0]
