"""The keyword arguments of `LLM`, as flags of `hadal serve`, which alone knows and checks them."""

from collections.abc import Mapping
from contextlib import suppress

from hadal import _native
from hadal._json import dump


def _turn_off(name: str) -> list[str]:
    try:
        _native.check_flags([f"--no-{name}"])
    except _native.UnsupportedError:
        raise
    except ValueError:
        pass
    else:
        return [f"--no-{name}"]
    # A switch that has no opposite is off unless it is given, but it must be one that exists.
    with suppress(_native.UnsupportedError):
        _native.check_flags([f"--{name}"])
    return []


def _spell(name: str, value: object) -> list[str]:
    if value is None:
        return []
    if isinstance(value, bool):
        return [f"--{name}"] if value else _turn_off(name)
    if isinstance(value, Mapping):
        return [f"--{name}={dump(value)}"]
    if isinstance(value, list | tuple):
        return [f"--{name}", *map(str, value)] if value else []
    return [f"--{name}={value}"]


def to_flags(options: Mapping[str, object]) -> list[str]:
    return [flag for key, value in options.items() for flag in _spell(key.replace("_", "-"), value)]
