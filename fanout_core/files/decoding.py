"""Which encoding a file is in, when nobody has said. Files of items and documents both ask here."""

import re

# Below this, chardet has too few letters to go by. It readily takes Chinese names for Korean.
_CONFIDENT, _CONFIDENT_OF_KOREAN = 0.045, 0.2
_SAMPLE = 200_000
# Only words that are not ASCII tell. Among English titles, chardet would be sure that Polish names are Western too.
_TELLING = re.compile(rb"(?<![0-9@-\xff])[0-9@-\x7f]*+[\x80-\xff][0-9@-\xff]*")
# Such as £5, 5µg and 37°C, which belong to no language.
_WESTERN_SIGN = re.compile(rb"[0-9]*[\x80\xa3\xa9\xb0\xb1][0-9]*[CF]?|[0-9]*\xb5[A-Za-z]{1,3}")


def guess_encoding(content: bytes) -> tuple[str | None, bool]:
    """The likeliest encoding of bytes that are not UTF-8, and whether it can be relied on. None if they are no text."""
    import chardet

    words = [word for word in _TELLING.findall(content) if not _WESTERN_SIGN.fullmatch(word)]
    sample = content if b"\0" in content else b" ".join(words)
    if not sample:
        return "windows-1252", True
    found = chardet.detect(sample[:_SAMPLE], encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True)
    name = found["encoding"] and found["encoding"].lower()
    return name, found["confidence"] >= (_CONFIDENT_OF_KOREAN if name == "cp949" else _CONFIDENT)
