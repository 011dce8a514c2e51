"""Word's equations and MathML as plain text, with the brackets that their layout implies."""

from typing import Any

from fanout_core.documents.marks import LOWERED, RAISED, fraction, marked, operand, root

_INVISIBLE = str.maketrans("\u2061\u2062\u2063\u2064", "  , ")


def local_name(element: Any) -> str:
    """Without its namespace or its prefix."""
    return str(element.tag).rpartition("}")[2].rpartition(":")[2]


def office_math(element: Any) -> str:
    name = local_name(element)

    def parts(kind: str) -> list[str]:
        return [office_math(child) for child in element.iterfind(f"{{*}}{kind}")]

    def part(kind: str) -> str:
        return "".join(parts(kind))

    def setting(kind: str, default: str) -> str:
        found = element.find(f"{{*}}{name}Pr/{{*}}{kind}")
        return default if found is None else next(iter(found.values()), "")

    def scripts() -> str:
        return marked(part("sub"), LOWERED) + marked(part("sup"), RAISED)

    match name:
        case "t":
            return str(element.text or "").translate(_INVISIBLE)
        case "del" | "moveFrom":
            return ""
        case "d":
            return setting("begChr", "(") + setting("sepChr", "|").join(parts("e")) + setting("endChr", ")")
        case "f" if setting("type", "bar") == "noBar":
            return f"{part('num')}; {part('den')}"
        case "f":
            return fraction(part("num"), part("den"))
        case "sSup" | "sSub" | "sSubSup":
            return _base(part("e")) + scripts()
        case "sPre":
            return f" {scripts()}{part('e')}"
        case "rad":
            return root(part("e"), part("deg"))
        case "nary":
            return f"{setting('chr', '∫')}{scripts()} {operand(part('e'))}"
        case "func":
            argument = part("e").strip()
            return f" {part('fName')}{argument if argument[:1] == '(' and argument[-1] == ')' else f'({argument})'}"
        case "limLow" | "limUpp":
            return part("e") + marked(part("lim"), LOWERED if name == "limLow" else RAISED)
        case "acc":
            return operand(part("e")) + setting("chr", "\u0302")
        case "bar":
            return operand(part("e")) + ("\u0305" if setting("pos", "bot") == "top" else "\u0332")
        case "m" | "eqArr":
            return "; ".join(parts("mr") + parts("e"))
        case "mr":
            return ", ".join(parts("e"))
    return "".join(map(office_math, element))


def mathml(element: Any) -> str:
    name, parts = local_name(element), [mathml(child) for child in element]
    first, second, third = [*parts, "", "", ""][:3]
    match name:
        case "annotation" | "annotation-xml" | "mphantom":
            return ""
        case "mspace":
            return " "
        case "mfrac" if element.get("linethickness", "").rstrip("ptxem") == "0":
            return f"{first}; {second}"
        case "mfrac":
            return fraction(first, second)
        case "mover" if len(second) == 1 and not second.isalnum():
            return operand(first) + {"¯": "\u0305", "‾": "\u0305", "^": "\u0302", "~": "\u0303"}.get(second, second)
        case "msup" | "mover":
            return _base(first) + marked(second, RAISED)
        case "msub" | "munder":
            return _base(first) + marked(second, LOWERED)
        case "msubsup" | "munderover":
            return _base(first) + marked(second, LOWERED) + marked(third, RAISED)
        case "mmultiscripts":
            return _multiscripts(element, parts)
        case "msqrt":
            return root("".join(parts))
        case "mroot":
            return root(first, second)
        case "mfenced":
            between = element.get("separators", ",").strip()[:1]
            return str(element.get("open", "(") + between.join(parts) + element.get("close", ")"))
        case "mtable":
            return "; ".join(parts)
        case "mtr" | "mlabeledtr":
            return ", ".join(parts)
    return (element.text or "").strip().translate(_INVISIBLE) + "".join(parts)


def _multiscripts(element: Any, parts: list[str]) -> str:
    turn = [*map(local_name, element), "mprescripts"].index("mprescripts")

    def scripts(pairs: list[str]) -> str:
        return "".join(marked(each, RAISED if place % 2 else LOWERED) for place, each in enumerate(pairs))

    return scripts(parts[turn + 1 :]) + "".join(parts[:1]) + scripts(parts[1:turn])


def _base(text: str) -> str:
    """What a power applies to. A name or a sign, such as log or ∑, needs no brackets."""
    return text if text.isalpha() or len(text) <= 1 else operand(text)
