"""The few CSS properties that change what a page's text says, from its tags, its style sheets and its attributes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element

import cssselect2
import tinycss2

Style = dict[str, str]

_PROPERTIES = {"display", "visibility", "vertical-align", "position", "top", "font-size", "font-family", "white-space"}
_PROPERTIES |= {"text-decoration", "text-decoration-line"}
_BY_TAG: dict[str, Style] = {
    "sup": {"vertical-align": "super"},
    "sub": {"vertical-align": "sub"},
    **{tag: {"text-decoration": "line-through"} for tag in ("s", "strike", "del")},
    **{tag: {"white-space": "pre"} for tag in ("pre", "textarea")},
}


def styles_of(top: Element) -> dict[Element, Style]:
    """Each element's own style, without what it inherits. Sheets in other files are not fetched."""
    matcher, rules = cssselect2.Matcher(), 0
    for sheet in top.iter("style"):
        if _is_for_a_screen(sheet.get("media", "")):
            for selector, declared in _rules(sheet.text or ""):
                matcher.add_selector(selector, declared)
                rules += 1
    styles = {}
    for wrapped in cssselect2.ElementWrapper.from_html_root(top).iter_subtree():
        element = wrapped.etree_element
        style = dict(_BY_TAG.get(element.tag, {}))
        if element.get("hidden", "until-found") != "until-found":
            style["display"] = "none"
        if element.tag == "font" and "face" in element.attrib:
            style["font-family"] = element.attrib["face"]
        declared = [
            each for *_, pseudo, rule in (matcher.match(wrapped) if rules else ()) if not pseudo for each in rule
        ]
        declared += _declarations(element.attrib["style"]) if "style" in element.attrib else []
        style |= {name: value for _, name, value in sorted(declared, key=lambda each: each[0])}
        if element.tag in ("sup", "sub"):  # Sheets reset these to the baseline only to shift them in another way.
            style |= _BY_TAG[element.tag] | {"position": ""}
        if element.tag in ("html", "body"):
            style.pop("visibility", None)
        if style:
            styles[element] = style
    return styles


def _rules(source: Any) -> Iterator[tuple[Any, list[tuple[bool, str, str]]]]:
    for rule in tinycss2.parse_stylesheet(source, skip_comments=True, skip_whitespace=True):
        if rule.type == "qualified-rule" and (declared := _declarations(rule.content)):
            with suppress(cssselect2.SelectorError):
                yield from ((selector, declared) for selector in cssselect2.compile_selector_list(rule.prelude))
        elif rule.type == "at-rule" and rule.lower_at_keyword in ("media", "layer") and rule.content:
            yield from _rules(rule.content) if _is_for_a_screen(tinycss2.serialize(rule.prelude)) else ()


def _is_for_a_screen(media: str) -> bool:
    """A wide one."""
    return "max-" not in media and ("print" not in media or "screen" in media)


def _declarations(source: Any) -> list[tuple[bool, str, str]]:
    return [
        (each.important, each.lower_name, tinycss2.serialize(each.value).strip().lower())
        for each in tinycss2.parse_blocks_contents(source, skip_comments=True, skip_whitespace=True)
        if each.type == "declaration" and each.lower_name in _PROPERTIES
    ]
