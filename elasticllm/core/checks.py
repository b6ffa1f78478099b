"""Checks of single values, so that every entry point refuses bad input in the same words."""

import math
from collections.abc import Collection
from contextlib import suppress
from numbers import Integral, Real
from typing import NoReturn

from elasticllm.core.errors import InvalidArgumentError

INT32_MAX = 2**31 - 1


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise InvalidArgumentError(f"{name} must be {wanted}, not {value!r:.80}", param=name)


def check_int(name: str, value: object, low: int, high: int = INT32_MAX) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        refuse(name, f"a whole number from {low} to {high}", value)


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Accept a finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
            if math.isfinite(number) and low <= number <= high and not (above and number == low):
                return
    limit = "" if high == math.inf else f" and at most {high:g}"
    refuse(name, f"a number {'above' if above else 'of at least'} {low:g}{limit}", value)


def check_bool(name: str, value: object) -> None:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(name, f"one of {', '.join(choices)}", value)


def clean_api_key(given: str | None) -> str | None:
    """One from a file ends in a line break. The error does not show the key."""
    if not given:
        return None
    if (key := given.strip()) and key.isascii() and key.isprintable():
        return key
    raise InvalidArgumentError(
        "the API key has a line break or a character that is not printable ASCII, or is blank: "
        "correct --api-key or $ELASTICLLM_API_KEY"
    )
