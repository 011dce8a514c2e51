"""What the bundled jobs accept from a submitter. The page builds its form from the models."""

import hashlib
import math
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fanout_core import PermanentError
from fanout_core.documents import check_folder

from .fields import WantedField

# Keeps the schema within what OpenAI-compatible servers take for one structured answer.
MAX_FIELDS = 100
# Seconds. Below the job's timeout of 1,800, which a longer sleep could only run into.
MAX_SECONDS = 1500
# The most that a task can have.
MAX_ITEMS = 10_000_000


def _as_rows(fields: object) -> object:
    """The short forms of `fields`: names with commas between them, a list of names, or names and descriptions."""
    match fields:
        case None:
            return []
        case str() if fields.lstrip().startswith(("[", "{")):
            raise ValueError("this is JSON inside a string: on the command line, write fields:=JSON")
        case str() if not fields.replace(",", "").strip():
            raise ValueError("give names with commas between them")
        case str():
            return _as_rows([name for name in fields.split(",") if name.strip()])
        case list() if all(isinstance(name, str) for name in fields):
            return _as_rows(dict.fromkeys(fields, ""))
        case Mapping():
            described = {str(name).strip(): about for name, about in fields.items()}
            return [{"name": name, "description": about} for name, about in described.items()]
    return fields


class Questions(BaseModel):
    """What to ask a language model about each text."""

    model_config = ConfigDict(extra="forbid")

    fields: Annotated[
        list[WantedField],
        # A form draws the first of these, as a table.
        BeforeValidator(_as_rows, json_schema_input_type=list[WantedField] | list[str] | dict[str, str] | str | None),
    ] = Field(
        default=[],
        title="Fields to extract",
        description="What a language model should find in each document. Each becomes a column of the spreadsheet. "
        "With none, only the text is read.",
    )
    quotations: bool = Field(
        default=False,
        title="Quotations",
        description="Ask for the passage behind each value, find its page, and mark the value if the document has no "
        "such passage.",
    )

    @field_validator("fields")
    @classmethod
    def _few_and_different(cls, fields: list[WantedField]) -> list[WantedField]:
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"there are {len(fields):,} fields; the most is {MAX_FIELDS}")
        names = [field.name for field in fields]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two fields have the name {reprlib.repr(repeated[0])}")
        return fields


class DocumentParams(Questions):
    """Which documents to read, and what to ask about each."""

    folder: str | None = Field(
        default=None,
        min_length=1,
        title="Folder",
        description="A folder that the workers can read, or a URL such as s3://bucket/papers. Its subfolders are read "
        "too. Leave it empty if you upload the documents.",
    )
    omit_text: bool = Field(
        default=False,
        title="Leave out the full text",
        description="Keep each document's text out of the results, for a smaller spreadsheet.",
    )
    encoding: str | None = Field(
        default=None,
        min_length=1,
        title="Encoding of text files",
        description="For old text files whose encoding is guessed wrongly, such as windows-1252 or gbk.",
    )
    _remote: bool = PrivateAttr(False)

    @property
    def remote(self) -> bool:
        """Whether the task came through the HTTP API."""
        return self._remote

    @field_validator("folder")
    @classmethod
    def _a_path_or_a_plain_url(cls, folder: str | None) -> str | None:
        return folder and check_folder(folder)  # Before a URL with a password in it is stored.

    @field_validator("encoding")
    @classmethod
    def _a_known_encoding(cls, encoding: str | None) -> str | None:
        with suppress(ModuleNotFoundError):  # A submitter need not have the extra `documents`.
            import webencodings

            if encoding and not webencodings.lookup(encoding):
                raise ValueError("give a name such as windows-1252 or gbk")
        return encoding

    @model_validator(mode="after")
    def _note_the_source(self, info: ValidationInfo) -> Self:
        self._remote = bool(info.context and info.context.get("remote"))
        return self


@dataclass(frozen=True)
class SyntheticParams:
    """The params of `synthetic`: how many items, the seconds that each takes, and the share that fail."""

    count: int
    seconds: float
    fail_rate: float

    @classmethod
    def read(cls, params: Mapping[str, Any]) -> Self:
        """Check a task's params. A number may be spelled as a string, as `--param K=V` gives it."""
        _refuse_unknown(params, "count", "seconds", "fail_rate")
        count = _number(params, "count", default=100, most=MAX_ITEMS)
        if not count.is_integer():
            raise PermanentError(f"the param count must be a whole number, not {count}")
        return cls(
            count=int(count),
            seconds=_number(params, "seconds", default=0, most=MAX_SECONDS),
            fail_rate=_number(params, "fail_rate", default=0, most=1),
        )

    def fails(self, key: str) -> bool:
        """Whether the item with this key fails: the same answer in every process, run and task."""
        draw = int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest()) / 2**32
        return draw < self.fail_rate


def _refuse_unknown(params: Mapping[str, Any], *known: str) -> None:
    for name in params:
        if name not in known:
            raise PermanentError(f"unknown param {reprlib.repr(name)}: this job takes {', '.join(known)}")


def _number(params: Mapping[str, Any], name: str, *, default: float, most: int) -> float:
    value = params.get(name, default)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number <= most:
        raise PermanentError(f"the param {name} must be a number from 0 to {most:,}, not {reprlib.repr(value)}")
    return number
