"""Reading what a command wrote: text, or an array."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stallwise.schemas.errors import InputError
from stallwise.schemas.units import clip
from stallwise.trials.commands.printed import Printed, read_text
from stallwise.trials.standalone.timed_run import MAX_STDOUT_BYTES

MAX_ARRAY_BYTES = 512 << 20
_NPY_MAGIC = b"\x93NUMPY"

Output = Printed | NDArray[Any]


def bytes_of(path: Path) -> bytes:
    with path.open("rb") as file:
        limit = MAX_ARRAY_BYTES if file.read(len(_NPY_MAGIC)) == _NPY_MAGIC else MAX_STDOUT_BYTES
    if path.stat().st_size > limit:
        raise InputError(f"The output is over the limit of {limit >> 20} MiB. Write a part of it, or its sums.")
    return path.read_bytes()


def read_output(data: bytes) -> Output:
    if not data.startswith(_NPY_MAGIC):
        if b"\0" in data:
            raise InputError("The output is neither UTF-8 text nor a .npy file. Write it as one of those.")
        return read_text(data.decode("utf-8-sig", errors="backslashreplace"))
    try:
        values = np.load(file := io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header raises whatever its parser does
        raise InputError(f"The .npy file cannot be read ({clip(str(error), 200)}). Write it whole.") from None
    if values.dtype.kind not in "biufc":
        raise InputError(f"The .npy file holds {clip(str(values.dtype), 80)}. Save an array of numbers.")
    if file.read(1):
        raise InputError("The .npy file holds more than one array. Save them as one.")
    return np.ascontiguousarray(values)


def values_of(output: Output) -> NDArray[Any]:
    return output.values if isinstance(output, Printed) else output.ravel()


def place_of(output: Output, index: int) -> str:
    if isinstance(output, Printed):
        return output.quote(int(output.lines[index]))
    return f"index {[int(each) for each in np.unravel_index(index, output.shape)]}"
