"""The JSON files of a decoded trace."""

import codecs
import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stallwise.schemas.errors import DamagedError, InputError

MAX_DOCUMENT_BYTES = (2 << 30) - 4096  # the most that one read returns
_LIST_OPENING = re.compile(rb"\s*:\s*\[")

T = TypeVar("T")
Ints = NDArray[np.int64]


def damaged(path: Path, cause: object) -> InputError:
    return DamagedError(f"{path} is cut short or damaged ({str(cause)[:160]}). Copy or capture the thread trace again.")


def read_bytes(path: Path) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if (size := os.fstat(file.fileno()).st_size) > MAX_DOCUMENT_BYTES:
                raise InputError(f"{path} is over the limit of 2 GiB. Trace a shorter launch.")
            return file.read(size).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Copy the whole thread trace folder.") from None


def decode(path: Path, text: bytes | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=shape)
    except RecursionError:
        raise damaged(path, "nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "trailing characters" in str(error):
            raise damaged(path, "more follows its end, as when two runs are appended to each other") from None
        raise damaged(path, error if text else "it is empty") from None


def read_document(path: Path, shape: type[T]) -> T:
    return decode(path, read_bytes(path), shape)


def cut_out_list(text: bytes, key: bytes) -> tuple[bytes, bytes]:
    """A key's list of numbers, and the document with null in its place, which then parses fast."""
    place = text.find(b'"' + key + b'"')
    if place < 0 or not (opening := _LIST_OPENING.match(text, place + len(key) + 2)):
        return b"null", text
    start = opening.end() - 1
    beyond = min((found for mark in (b'"', b"}") if (found := text.find(mark, start)) >= 0), default=start)
    if not (stop := text.rfind(b"]", start, beyond) + 1):
        return b"null", text
    return text[start:stop], text[:start] + b"null" + text[stop:]


def integer_rows(path: Path, text: bytes, columns: int) -> Ints:
    """A JSON list of rows of integers, read without making a Python object of each number.

    Later versions of the format add columns at the end, and these are dropped.
    """
    digits = text.translate(None, b"[] \t\r\n")
    if digits in (b"", b"null"):
        return np.empty((0, columns), np.int64)
    width = text.count(b",", 0, text.find(b"]")) + 1
    try:
        numbers = np.fromstring(digits, dtype=np.int64, sep=",")
    except ValueError:
        raise damaged(path, "a record holds something other than integers") from None
    rows = np.count_nonzero(np.frombuffer(text, np.uint8) == ord("]")) - 1
    if width < columns or len(numbers) != rows * width:
        raise damaged(path, f"a record does not have {max(width, columns)} numbers")
    return numbers.reshape(rows, width)[:, :columns]
