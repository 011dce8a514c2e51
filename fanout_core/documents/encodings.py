"""The bytes of a text file or a page, as text."""

import codecs
import re

import webencodings

from fanout_core.files.decoding import guess_encoding
from fanout_core.model.errors import PermanentError

_ADVICE = "save it as UTF-8, or give its encoding, such as windows-1252"


def declared_encoding(content: bytes) -> str | None:
    """The encoding that a page names for itself, if a browser would know it."""
    found = re.search(rb"""<(?:meta|\?xml)\s[^<>]*(?:charset|encoding)\s*=\s*["']?([\w:-]+)""", content[:8192], re.I)
    known = found and webencodings.lookup(found[1].decode())
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    return str(known.name) if known and not known.name.startswith("utf-16") else None


def decoded(content: bytes, encoding: str | None, whole: bool) -> tuple[str, str | None]:
    """The text, and its encoding if that had to be guessed. A byte-order mark overrules `encoding`."""
    guess = None
    try:
        try:
            text = webencodings.IncrementalDecoder(encoding or "utf-8", errors="strict").decode(content, final=whole)
        except UnicodeDecodeError:
            if encoding or not (guess := _guess(content)):
                raise
            text = codecs.getincrementaldecoder(guess)().decode(content, final=whole)
    except LookupError:
        raise PermanentError(f"the encoding {encoding!r} is unknown; give a name such as windows-1252 or gbk") from None
    except UnicodeDecodeError as error:
        name = guess or error.encoding
        raise PermanentError(f"the file is not valid {name} near byte {error.start:,}: {_ADVICE}") from None
    if "\0" in text:
        raise PermanentError(f"the file holds NUL bytes, so it is binary or in another encoding: {_ADVICE}")
    if not text:
        raise PermanentError("the file is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n"), guess


def _guess(content: bytes) -> str | None:
    guess, sure = guess_encoding(content)
    return guess and (guess if sure else "windows-1252")
