"""Taking keys, passwords and tokens out of whatever is about to be stored, logged or shown."""

import os
import re
from functools import lru_cache
from typing import Any, overload

MASK = "***"

# How the name of a header, a field or a variable ends if it holds a credential.
_NAME = (
    r"(?:password|passwd|passphrase|secret|token|authorization|cookie"
    r"|(?:api|access|account|secret|private|subscription|auth|functions)[-_]?key)"
)
# In a URL's query, these do too.
_PARAMETER = r"(?:[\w.-]{0,40}(?:key|token|signature|credential|keyid)|sig|auth|pass|pwd|jwt|appid|code(?==[\w%-]{20}))"
# Code, a template or prose stands where the value would.
_NO_VALUE = r"(?![{<]|(?:none|null|true|false)\b|[a-z_.]{1,80}+[(\[])"
_PROSE = r"[a-z]{1,15}+,? [a-z]"
_QUOTED = r"""b?(?P<quote>\\?["'])(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\n]))+)"""
_BARE = r"""[^\s"',;&)}\]\\]++"""
_NAMED = r"""(?:key|word|sswd|rase|cret|oken|tion|okie)(?:[\\"']| ?[:=])"""
# What follows "://" is read up to the next "://" at most, which keeps the search linear.
_IN_URL = r"""(?:[^\s@"<>:]|:(?!//))"""

# No group has a possessive quantifier, which Python 3.11's early releases get wrong.
# Each rule has a hint, which is quick to look for in lower-case text, and a pattern whose last group is the credential.
_RULES = [
    (
        "://[^ /@:]*[:@]",
        rf"""://(?:[^\s/:"'\[]{{0,256}}+:(?!\d{{1,5}}(?:[/?#,')]|$))({_IN_URL}+(?:@[^\s@/?#"',]*+(?=@))*)"""
        r"|([\w.%-]{20,}+))@",
    ),
    ("=", rf"""(?i)[?&](?:amp;)?{_PARAMETER}=(?!\{{)([^\s"'&#<>)\\]++)"""),
    ("cookie: ", r"""(?i)cookie: ([^\n"'=]{1,100}+=[^\n"']++)"""),
    ("pwd=", rf"(?i)[; ]pwd=(?!/)({_BARE})"),
    (
        _NAMED,
        rf"""(?i){_NAME}(?:(?:\\?["'])? ?[:=] ?|["'], (?=b["'])){_QUOTED}""",
    ),
    (
        _NAMED,
        rf"(?i){_NAME}(?:=|: ?(?:(?:bearer|basic|token|key|apikey) |(?!{_PROSE})))(?!b\\?[\"']){_NO_VALUE}({_BARE})",
    ),
    ("bearer ", r"(?i)\bbearer (?![a-z]{1,15}\b(?![-+/=~]|\.\w))([\w.~+/=-]{6,}+)"),
    (
        r"[-_](?:(?<=sk.|hf.)|(?<=gh._|xai-|llx-|plx-|pat.)|(?<=xox.-|live_))",
        r"(?<![A-Za-z0-9-])(?:(?:sk|glpat|xox[abprs])-([\w-]{16,}+)"
        r"|(?:[sr]k_live_|sk_test_|g?sk_|hf_|gh[pos]_|xai-|llx-|pplx-)([A-Za-z0-9]{20,}+)|github_pat_(\w{20,}+))",
    ),
    (
        r"a(?:iza|[ks]ia\w{16}|29\.)|eyj",
        r"(?<![\w-])(?:AIza([\w-]{30,}+)|A[KS]IA([A-Z0-9]{16})\b|ya29\.([\w.-]{20,}+)|eyJ([\w-]{8,}+\.[\w.-]{8,}+))",
    ),
    ("private key-", r"BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w\s+/=\\]++)"),
    (
        "/(?:services/|webhooks/|bot)",
        r"(?:hooks\.slack\.com/services/|discord\.com/api/webhooks/|api\.telegram\.org/(?:file/)?bot(?=\d))([\w/:-]++)",
    ),
]
_COMPILED = [(re.compile(hint).search, re.compile(pattern)) for hint, pattern in _RULES]
_is_credentials_name = re.compile(rf"(?i){_NAME}$").search
_is_credentials_variable = re.compile(r"(?i)(?:KEY|TOKEN|SECRET|PASSWORD)$").search
# A parser's or a model's token is no credential, and nor is a count.
_is_a_word = re.compile(r"(?s).{0,5}|\s?[^\W\d_]{1,15}").fullmatch
_SHORTEST_VARIABLE = 12  # A shorter value, such as "postgres" or "dummy", is also an ordinary word.


@overload
def mask(value: str) -> str: ...
@overload
def mask(value: object) -> Any: ...
def mask(value: object) -> Any:
    """`value` with `***` in place of each credential. It takes linear time, and masking twice changes nothing more.

    Dicts, lists and tuples are copied, and a text under a name such as `x-api-key` is masked whole. Any other object
    stays as it is, unless its `repr` shows a credential: that text, masked, then takes its place.
    """
    if isinstance(value, str):
        return _mask_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, dict):
        return {mask(name): MASK if _names_one(name, each) else mask(each) for name, each in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        is_a_header = len(value) == 2 and _names_one(*value)
        masked = [value[0], MASK] if is_a_header else [mask(each) for each in value]
        return masked if isinstance(value, list) else tuple(masked)
    shown = repr(value)
    return value if (text := _mask_text(shown)) == shown else text


def _names_one(name: object, value: object) -> bool:
    if not (isinstance(name, str) and isinstance(value, str) and value and (found := _is_credentials_name(name[-20:]))):
        return False
    return not (found[0].lower() == "token" and _is_a_word(value))


def _mask_text(text: str) -> str:
    if len(text) < 8:
        return text
    for known in _in_environment(len(os.environ)):
        text = text.replace(known, MASK)
    lower = text.lower()
    for find_hint, pattern in _COMPILED:
        if find_hint(lower):
            text = pattern.sub(_hide, text)
    return text


def _hide(found: re.Match[str]) -> str:
    assert found.lastindex is not None
    whole, credential = found[0], found[found.lastindex]
    if whole[:5].lower() == "token" and _is_a_word(credential):
        return whole
    start = found.start(found.lastindex) - found.start()
    return whole[:start] + MASK + whole[start + len(credential) :]


@lru_cache(maxsize=1)
def _in_environment(_size: int) -> list[str]:
    """The process's own keys, which may have any shape. They are read again when a variable is added, as from .env."""
    values = {value.strip() for name, value in os.environ.items() if _is_credentials_variable(name)}
    return sorted((value for value in values if len(value) >= _SHORTEST_VARIABLE), key=len, reverse=True)
