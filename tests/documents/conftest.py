import pytest

from fanout_core.documents import ocr
from fanout_core.documents.reading import read


@pytest.fixture
def document_of(tmp_path):
    def document_of(kind, content, **options):
        (path := tmp_path / f"file{kind}").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, kind.lower(), **options)

    return document_of


@pytest.fixture
def text_of(document_of):
    return lambda kind, content, encoding=None: document_of(kind, content, encoding=encoding).text


@pytest.fixture
def no_ocr(monkeypatch):
    """As on a machine without the extra, where whatever needs OCR fails and says why."""
    monkeypatch.setattr(ocr, "is_installed", lambda: False)
