"""The tools that `loopl run` offers by default."""

import ast
import functools
import math
import operator
import zoneinfo
from collections.abc import Callable
from datetime import datetime
from typing import Any

from loopl_actors.tools.decorator import tool


@tool
def current_time(timezone: str = "local") -> str:
    """Get the current date and time in a time zone.

    Args:
        timezone: An IANA name, such as Europe/Paris.
    """
    key = timezone.strip().casefold().replace(" ", "_")
    if key in ("local", ""):
        now = datetime.now().astimezone()
    elif name := _zones().get(key):
        now = datetime.now(zoneinfo.ZoneInfo(name))
    else:
        # The same city in another region may be another place, so it is only suggested.
        example = _zones().get(key.rpartition("/")[2], "Europe/Paris")
        raise ValueError(f"there is no time zone {timezone!r}; give one such as {example}")
    return now.strftime("%A %Y-%m-%d %H:%M %Z")


@functools.cache
def _zones() -> dict[str, str]:
    """Zone names by their lower-case spelling, and by their city alone."""
    names = sorted(zoneinfo.available_timezones(), reverse=True)
    # Etc/GMT+9 is nine hours behind, so it must not answer to "GMT+9".
    cities = {n.rpartition("/")[2].casefold(): n for n in names if not n.startswith("Etc/")}
    return cities | {name.casefold(): name for name in names}


MAX_EXPRESSION_CHARS = 1000
MAX_DIGITS = 1000


def _power(base: float, exponent: float) -> Any:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > MAX_DIGITS:
        raise OverflowError
    return base**exponent


def _round(number: float, digits: int | None = None) -> float:
    if abs(digits or 0) > MAX_DIGITS:
        raise OverflowError
    return round(number, digits)


OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"abs": abs, "min": min, "max": max, "round": _round, "pow": _power},
    **{n: getattr(math, n) for n in ("sqrt", "exp", "log", "log10", "sin", "cos", "tan")},
    **{"floor": math.floor, "ceil": math.ceil},
}
CONSTANTS = {"pi": math.pi, "e": math.e}
SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-"})


@tool
def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise ValueError(f"the expression has over {MAX_EXPRESSION_CHARS} characters; split it")
    try:
        value = _evaluate(ast.parse(expression.translate(SPELLINGS).strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(
            f"that is not arithmetic; use numbers, + - * / // % **, and {', '.join(FUNCTIONS)}"
        ) from None
    except OverflowError:
        raise ValueError(f"a number is too large: the limit is {MAX_DIGITS} digits") from None
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _evaluate(node: ast.expr) -> float:
    value: Any
    match node:
        case ast.Constant(number) if type(number) in (int, float):
            value = number
        case ast.Name(name) if name in CONSTANTS:
            value = CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            value = OPERATORS[type(op)](_evaluate(left), _evaluate(right))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            value = FUNCTIONS[name](*map(_evaluate, arguments))
        case _:
            raise SyntaxError
    if isinstance(value, complex):
        raise ValueError("the result is not a real number")
    if not abs(value) < 10**MAX_DIGITS:
        raise OverflowError
    return value  # type: ignore[no-any-return]
