"""Turns reward functions into the source of a module, with the names that they use."""

import __future__

import ast
import dis
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from re import Pattern
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shunter.api.errors import InvalidInput

_FIELD = "rewards"


def module_source(functions: Sequence[Callable[..., Any]]) -> str:
    """The functions, with the imports, constants and helper functions that they refer to."""
    parts: dict[str, str] = {}
    for function in functions:
        _add_function(function, parts)
    # Annotations may name what no function uses.
    return "\n".join(["from __future__ import annotations", *parts.values()])


def _add_function(function: Any, parts: dict[str, str]) -> None:
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(function) if isinstance(function, FunctionType) else ""
    if not source or not (name := function.__name__).isidentifier():
        raise InvalidInput(_FIELD, "must be functions defined with def, in a file or a notebook")
    if name in parts:
        return
    parts[name] = ""  # for a function that calls itself
    # Dedenting a nested function would change its multi-line strings.
    source = f"if True:\n{source}" if source[0].isspace() else source
    known = function.__globals__ | inspect.getclosurevars(function).nonlocals
    for used in _names_in(source):
        if used in known and used not in parts:
            _add_value(used, known[used], function, parts)
    del parts[name]
    parts[name] = source  # after what its defaults and decorators need


def _add_value(name: str, value: Any, user: FunctionType, parts: dict[str, str]) -> None:
    module = getattr(value, "__module__", None)
    if isinstance(value, ModuleType):
        parts[name] = f"import {value.__name__} as {name}"
    elif isinstance(value, FunctionType) and module == user.__module__:
        _add_function(value, parts)
        parts.setdefault(name, f"{name} = {value.__name__}")
    elif isinstance(value, Pattern):
        parts[name] = f"{name} = __import__('re').compile({value.pattern!r}, {value.flags})"
    elif callable(value) and module not in (None, user.__module__) and hasattr(value, "__name__"):
        parts[name] = f"from {module} import {value.__name__} as {name}"
    else:
        try:
            ast.literal_eval(text := repr(value))
        except (ValueError, SyntaxError):
            problem = f"{user.__name__} uses {name}, a {type(value).__name__} that cannot be sent"
            raise InvalidInput(_FIELD, f"{problem}; make it inside the function") from None
        parts[name] = f"{name} = {text}"


def _names_in(source: str) -> Iterator[str]:
    """The names that the function takes from outside. Its locals and attributes are not."""
    flags = __future__.annotations.compiler_flag
    pending = [compile(source, "<reward>", "exec", flags)]
    while pending:
        code = pending.pop()
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        loads = (i for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        yield from (load.argval for load in loads)
