"""Reads a column of numbers or dates whose spelling is not known beforehand.

1.210 and 01/02/2024 each have two meanings. So a column is read in every way at once, a way is
given up at the first cell that it cannot read, and the ways that are left must agree.
"""

import re
from array import array
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, time
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from elasticllm.core.checks import INT32_MAX
from elasticllm.core.errors import InvalidArgumentError

Reading = Callable[[str], float]  # raises ValueError for a cell that is not spelled its way

_MAX_SECONDS = 1e11  # Unix time is below this in seconds, and above it in smaller units
_DATE_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y")
_DATE_AND_TIME = re.compile(r"(.+?)[ T,]+(\d\d?)(:\d\d:\d\d\S*?)(?: ?([AP])M| UTC)?", re.IGNORECASE)
_GROUPED = {
    point: re.compile(rf"[1-9]\d{{0,2}}(?:[{comma}'\s]\d{{3}})+(?:[{point}]\d*)?")
    for point, comma in (".,", ",.")
}


class Column:
    """With `relative`, only the differences between values matter, and the least becomes 0."""

    def __init__(
        self, name: str, wanted: str, readings: Iterable[Reading], *, relative: bool = False
    ) -> None:
        self._name = name
        self._wanted = wanted
        self._relative = relative
        self._values = {reading: array("d") for reading in readings}
        self._given_up: list[Reading] = []
        self._first_doubt = ""

    def add(self, line: int, cell: str) -> None:
        meanings = set()
        for reading, values in list(self._values.items()):
            try:
                values.append(reading(cell))
                meanings.add(values[-1])
            except ValueError:
                del self._values[reading]
                if not self._values:
                    raise self._unreadable(line, cell) from None
                self._given_up.append(reading)
        if len(meanings) > 1 and not self._first_doubt:
            self._first_doubt = f"line {line}: {self._name} {cell!r}"

    def values(self) -> NDArray[np.float64]:
        candidates = [np.asarray(values) for values in self._values.values()]
        first, *others = (c - c.min() if self._relative else c for c in candidates)
        if any(np.abs(other - first).max() > 1e-5 for other in others):
            raise InvalidArgumentError(
                f"{self._first_doubt} can be read in two ways, and no other row settles it: save "
                "the file with commas between columns, dates as 2024-01-31 and numbers as 1234.5"
            )
        return first

    def _unreadable(self, line: int, cell: str) -> InvalidArgumentError:
        wanted = self._wanted
        if any(_reads(reading, cell) for reading in self._given_up):
            wanted = "spelled as in the rows above"
        found = f"{cell!r:.60}" if cell else "empty"
        return InvalidArgumentError(f"line {line}: {self._name} is {found}, but must be {wanted}")


def count_column(name: str, *, decimal_marks: str) -> Column:
    readings = [partial(_count, point) for point in decimal_marks]
    return Column(name, "a whole number of tokens", readings)


def time_column(name: str, *, decimal_marks: str, unit: str) -> Column:
    """Seconds from the earliest row. Plain numbers are in `unit`: seconds or milliseconds."""
    per_second = {"seconds": 1, "milliseconds": 1000}[unit]
    readings: list[Reading] = [partial(_seconds, point, per_second) for point in decimal_marks]
    readings += [
        partial(_moment, order, zoned) for order in _DATE_ORDERS for zoned in (False, True)
    ]
    wanted = f"a time such as 2024-01-31 18:15:46.68, or a number of {unit}"
    return Column(name, wanted, readings, relative=True)


def _reads(reading: Reading, cell: str) -> bool:
    try:
        reading(cell)
    except ValueError:
        return False
    return True


def _number(point: str, cell: str) -> float:
    if cell.isdecimal():
        return float(cell)
    if _GROUPED[point].fullmatch(cell):
        cell = re.sub(rf"[^\d{point}]", "", cell)
    if point == "," and "." in cell:
        raise ValueError(cell)
    return float(cell.replace(point, "."))


def _count(point: str, cell: str) -> float:
    count = _number(point, cell)
    if not (count.is_integer() and 0 <= count <= INT32_MAX):
        raise ValueError(cell)
    return count


def _seconds(point: str, per_second: int, cell: str) -> float:
    seconds = _number(point, cell) / per_second
    if not abs(seconds) < _MAX_SECONDS:
        raise ValueError(cell)
    return seconds


def _moment(order: str, zoned: bool, cell: str) -> float:
    """Times with no zone are taken as UTC, so that the local clock changes add no hour."""
    if not (match := _DATE_AND_TIME.fullmatch(cell)):
        raise ValueError(cell)
    day, hour, rest, half = match.groups()
    hour = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
    clock = time.fromisoformat(f"{hour:02}{rest}")
    if (clock.tzinfo is not None) != zoned:
        raise ValueError(cell)
    return datetime.combine(_date(order, day), clock, clock.tzinfo or UTC).timestamp()


@lru_cache(maxsize=64)
def _date(order: str, text: str) -> date:
    return datetime.strptime(re.sub(r"[-/.,]", " ", text), order).date()
