import pytest

from fanout_workers import asking
from fanout_workers import llm as calling
from tests.support.llm import MockLLM


@pytest.fixture
def llm(monkeypatch):
    # A later mock may get the same port.
    monkeypatch.setattr(calling, "_changes", {})
    monkeypatch.setattr(asking, "_wordy", set())
    with MockLLM() as llm:
        for name, value in llm.environment.items():
            monkeypatch.setenv(name, value)
        yield llm
