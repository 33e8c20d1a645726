"""What Go's sigs.k8s.io/yaml writes for maps of strings and numbers. Instance IDs hash it.

PyYAML quotes, orders and folds otherwise, and libyaml's output varies with its version.
"""

import math
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cmp_to_key

_WIDTH = 80
_LONGEST_SIMPLE_KEY = 128
_BREAKS = "\n\r\x85\u2028\u2029"
_ESCAPES = dict(zip('\0\a\b\t\n\v\f\r\x1b"\\\x85\xa0\u2028\u2029', '0abtnvfre"\\N_LP', strict=True))
_UNPRINTABLE = re.compile("[^\n\x20-\x7e\xa0-\ud7ff\ue000-\ufefe\uff00-\ufffd]")
_INDICATOR = re.compile(r"""^(---|\.\.\.|[#,\[\]{}&*!|>'"%@` ]|[-?]( |$))|:( |$)| #| $""")
_WORD = re.compile(
    r"|~|[yYnN]|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)|"
    + "|".join(
        f"{word}|{word.title()}|{word.upper()}"
        for word in ("yes", "no", "true", "false", "on", "off", "null")
    )
)
_BASE_60 = re.compile(r"[-+]?[0-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9_]*)?")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PREFIXED = re.compile(r"[-+]?0([xX][0-9a-fA-F]+|[oO][0-7]+|[bB][01]+)")
_TIME = r"(\d\d?):(\d\d?):(\d\d?)(?:[.,]\d+)?"
_TIMESTAMP = re.compile(
    rf"(\d{{4}})-(\d\d?)-(\d\d?)(?:[Tt]{_TIME}(?:Z|[-+]\d\d:\d\d)| +{_TIME})?", re.ASCII
)


def encode(mapping: Mapping[str, object], indent: int = 0) -> str:
    lines, margin = [], " " * indent
    for key in sorted(mapping, key=cmp_to_key(_compare)):
        value = mapping[key]
        if len(key.encode()) > _LONGEST_SIMPLE_KEY or any(each in _BREAKS for each in key):
            lines.append(f"{margin}? {_string(key, indent + 2, indent + 2)}")
            start = f"{margin}:"
        else:
            start = f"{margin}{_string(key, 0, None).rstrip()}:"
        if isinstance(value, Mapping):
            lines.append(f"{start}\n{encode(value, indent + 2)}")
        elif isinstance(value, str):
            lines.append(f"{start} {_string(value, len(start) + 1, indent + 2)}")
        else:
            lines.append(f"{start} {value}\n")
    return "".join(lines)


def _string(text: str, column: int, indent: int | None) -> str:
    """Returns it with its final line break. Without an indent, it stays on one line."""
    has_breaks = any(each in _BREAKS for each in text)
    is_odd = _UNPRINTABLE.search(text) or re.search(f" [{_BREAKS}]", text)
    if "\n" in text and indent and not (is_odd or text.endswith(" ")):
        return _literal(text, indent)
    if is_odd or has_breaks or _looks_typed(text):
        return f'"{_folded(text, column + 1, indent, quote=chr(34))}"\n'
    if _INDICATOR.search(text):
        return f"'{_folded(text, column + 1, indent, quote=chr(39))}'\n"
    return _folded(text, column, indent, quote="") + "\n"


def _literal(text: str, indent: int) -> str:
    if text[-1] not in _BREAKS:
        chomp, ending = "-", "\n"
    elif len(text) == 1 or text[-2] in _BREAKS:
        chomp, ending = "+", ""
    else:
        chomp, ending = "", ""
    body = re.sub(f"[^{_BREAKS}]+", lambda line: " " * indent + line[0], text)
    indicator = "2" if text[0] in " " + _BREAKS else ""
    return f"|{indicator}{chomp}\n{body}{ending}"


def _folded(text: str, column: int, indent: int | None, *, quote: str) -> str:
    """Breaks a line at the first single space past the width."""
    written = []
    for index, character in enumerate(text):
        before, after = text[index - 1 : index] if index else "", text[index + 1 : index + 2]
        is_gap = character == " " and before not in ("", " ") and after
        if indent and is_gap and column > _WIDTH and (after != " " or quote == '"'):
            piece = " " * indent + ("\\" if after == " " else "")
            written.append("\n")
            column = 0
        elif quote == '"':
            piece = _escaped(character)
        else:
            piece = character * (2 if character == quote else 1)
        written.append(piece)
        column += len(piece)
    return "".join(written)


def _escaped(character: str) -> str:
    if not (character in '"\\' + _BREAKS or _UNPRINTABLE.match(character)):
        return character
    if character in _ESCAPES:
        return "\\" + _ESCAPES[character]
    code = ord(character)
    return (
        f"\\x{code:02X}" if code < 2**8 else f"\\u{code:04X}" if code < 2**16 else f"\\U{code:08X}"
    )


def _looks_typed(text: str) -> bool:
    """Whether Go would read it back as something other than a string, were it not quoted."""
    if _WORD.fullmatch(text) or _BASE_60.fullmatch(text):
        return True
    if text[0] not in "+-.0123456789":
        return False
    if stamp := _TIMESTAMP.fullmatch(text):
        year, *rest = (int(each) for each in stamp.groups() if each)
        try:
            return bool(datetime(year or 400, *rest))  # type: ignore[arg-type]  # noqa: DTZ001
        except ValueError:
            return False
    plain = text if text[0] == "." else text.replace("_", "")
    if _PREFIXED.fullmatch(plain):
        return -(2**63) <= int(plain, 0) < 2 ** (63 if plain[0] == "+" else 64)
    return bool(_FLOAT.fullmatch(plain)) and math.isfinite(float(plain))


def _compare(left: str, right: str) -> int:
    """Go's order of keys: other characters before letters, and runs of digits by their value."""
    for index, (ours, theirs) in enumerate(zip(left, right, strict=False)):
        if ours == theirs:
            continue
        if ours.isalpha() or theirs.isalpha():
            return -1 if (ours.isalpha(), ours) < (theirs.isalpha(), theirs) else 1
        # Zeros count when they continue a number.
        is_inside = "0" in (ours, theirs) and re.search(r"[1-9][0-9]*\Z", left[:index])
        runs = [re.split("[^0-9]", each[index:])[0] for each in (left, right)]
        first, second = ((int(("1" if is_inside else "0") + run), len(run)) for run in runs)
        return -1 if (first, ours) < (second, theirs) else 1
    return len(left) - len(right)
