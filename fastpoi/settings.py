"""How a setting is declared, parsed and checked."""

import difflib
import math
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, cast, get_type_hints

from fastpoi.errors import InputError

_MOST = 10**9
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def setting(default: Any, least: float = 0, most: float = _MOST, choices: tuple[str, ...] = (), was: Any = None) -> Any:
    """A field with bounds or choices. They still hold where a subclass gives it another default.

    `was` is its value in a stored run that predates it, if that is not the default.
    """
    return field(default=default, metadata={"least": least, "most": most, "choices": choices, "was": was})


def setting_name(spelled: str) -> str:
    return spelled.strip().lower().replace("-", "_")


def unknown_setting(name: str, known: list[str]) -> InputError:
    close = difflib.get_close_matches(name, known, 3)
    hint = f"did you mean {' or '.join(close)}?" if close else f"the settings are {', '.join(known)}"
    return InputError(f"there is no setting {name!r}; {hint}")


@dataclass(frozen=True)
class Settings:
    """A section of settings. Values may be given as text, as from `--set`."""

    def __post_init__(self) -> None:
        for name, (kind, limits) in _declared(cast(Any, type(self))).items():
            if (value := getattr(self, name)) is None and kind not in (bool, int, float, str):
                continue
            value, least, most = _parse(name, kind, value), limits.get("least", 0), limits.get("most", _MOST)
            if choices := limits.get("choices"):
                if (value := value.strip().lower()) not in choices:
                    raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}")
            elif kind in (int, float) and not least <= value <= most:
                raise InputError(f"{name} is {value}; it must be from {least} to {most}")
            object.__setattr__(self, name, value)

    @classmethod
    def names(cls) -> list[str]:
        return [own.name for own in fields(cls)]

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Those that depend on another setting."""
        return {}

    @classmethod
    def earlier_values(cls) -> dict[str, Any]:
        """Those of the settings that a stored run may lack, where they are not the defaults."""
        declared = _declared(cast(Any, cls))
        return {name: limits["was"] for name, (_, limits) in declared.items() if limits.get("was") is not None}


@cache
def _declared(section: Any) -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each field's type and limits."""
    inherited = [
        own for base in reversed(section.__mro__) for own in getattr(base, "__dataclass_fields__", {}).values()
    ]
    limits, kinds = {own.name: dict(own.metadata) for own in inherited if own.metadata}, get_type_hints(section)
    return {own.name: (kinds[own.name], limits.get(own.name, {})) for own in fields(section)}


def _parse(name: str, kind: Any, value: Any) -> Any:
    try:
        if kind is bool:
            return _TRUTH[str(value).strip().lower()]
        if kind is int and isinstance(value, str | Integral):
            return int(value)
        if kind is float and isinstance(value, str | Real) and math.isfinite(float(value)):
            return float(value)
        if kind not in (int, float):
            return str(value)
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
    raise InputError(f"{name} is {value!r}; give {wanted}")
