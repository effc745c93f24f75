"""NVTX ranges, and among them the operators that PyTorch's emit_nvtx marks."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stallwise.backends.timelines.joining import in_order
from stallwise.backends.timelines.nesting import Nesting, by_thread
from stallwise.backends.timelines.operator_inputs import inputs_of
from stallwise.schemas.timeline import NO_ROW, OPERATOR_COLUMNS, RANGE_COLUMNS, table_of

_DETAILS = r"(?s), (?:(?:stashed )?seq|op_id|sizes) = .*"
_OPERATOR = r"\w+(?:::[\w: ]+)+|\w+Backward\d*"  # record_function's ranges get the same details
_SEQUENCE = r", (?:stashed )?seq = (\d{1,15})"
_SIZES = r", sizes = (\[[\d\[\], ]*\])"
_BACKWARD = r"autograd::engine::evaluate_function|\w+Backward\d*$"


def _forward_rows(operators: pd.DataFrame, sequence: "pd.Series[Any]") -> NDArray[np.int64]:
    """Of the operators that share a number, the last is the one that made the gradient's node."""
    rows, parents = np.arange(len(operators)), operators["parent"].to_numpy()
    outermost = np.where(parents == NO_ROW, rows, parents)
    while (outermost[outermost] != outermost).any():
        outermost = outermost[outermost]
    is_backward = operators["name"].str.match(_BACKWARD).to_numpy(bool)
    numbered = pd.DataFrame({"process": operators["process"], "sequence": sequence, "row": rows, "top": outermost})
    forward = numbered[~is_backward & ~is_backward[outermost]].dropna()
    backward = numbered[is_backward & is_backward[outermost]].dropna().drop_duplicates("top")
    keys = ["process", "sequence"]
    pairs = backward.merge(forward.drop_duplicates(keys, keep="last"), on=keys, suffixes=("", "_forward"))
    found = np.full(len(operators), NO_ROW)
    found[pairs["top"]] = pairs["row_forward"]
    return found


def ranges_and_operators(marked: pd.DataFrame, calls: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """`marked` has RANGE_COLUMNS, with names as the program gave them. Gives each call its operator."""
    marked = in_order(marked)
    names = marked["name"].str.replace(re.compile(_DETAILS), "", regex=True)
    is_operator = (names != marked["name"]) & names.str.fullmatch(_OPERATOR).astype(bool)
    plain = marked.assign(name=names)
    ranges = table_of(RANGE_COLUMNS, {name: plain[name][~is_operator] for name in RANGE_COLUMNS})
    operators = table_of(OPERATOR_COLUMNS, {name: plain[name][is_operator] for name in RANGE_COLUMNS})
    texts = marked["name"][is_operator].reset_index(drop=True)
    nesting = Nesting(by_thread(operators))
    operators["parent"], calls["operator"] = nesting.parents, nesting.around(by_thread(calls))
    operators["forward"] = _forward_rows(operators, texts.str.extract(_SEQUENCE, expand=False).astype(float))
    sizes = texts.str.extract(_SIZES, expand=False)
    inputs = {text: inputs_of(text.encode()) for text in sizes.dropna().unique()}
    operators["inputs"] = pd.Series([inputs.get(text) for text in sizes], dtype=object)
    return ranges, operators
