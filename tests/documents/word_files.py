"""Small Word files, written as XML."""

import io
import zipfile

_OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006"
_NAMESPACES = (
    f'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" xmlns:m="{_OFFICE}/math" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def make_docx(body, image=None, **parts):
    """`parts` are named for how the body refers to them, such as `footnotes` and `header`."""

    def links(targets):
        each = (
            f'<Relationship Id="{kind}" Type="{_OFFICE}/relationships/{kind}" Target="{to}"/>'
            for kind, to in targets.items()
        )
        return f"<Relationships>{''.join(each)}</Relationships>"

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as package:
        package.writestr("_rels/.rels", links({"officeDocument": "word/document.xml"}))
        media = {"image": "media/1.png"} if image else {}
        package.writestr("word/_rels/document.xml.rels", links({name: f"{name}.xml" for name in parts} | media))
        package.writestr("word/media/1.png", image or b"")
        for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items():
            package.writestr(f"word/{name}.xml", f"<w:{name} {_NAMESPACES}>{xml}</w:{name}>")
    return content.getvalue()
