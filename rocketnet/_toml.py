"""From a config file to its tables. Whatever the file holds, the only error is `ConfigError`."""

import re
import tomllib
from typing import Any

from rocketnet._errors import ConfigError

_MOST_CHARACTERS = 16 << 20
_TOO_DEEP = "its keys, tables or lists are nested far deeper than any setting is"
# The parser's time and memory grow with the square of the number of a key's parts.
_LONG_KEY = re.compile(
    r"""(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){256}""",
    re.MULTILINE,
)


def read_toml(path: str) -> dict[str, Any]:
    text = _read_text(path)
    if _LONG_KEY.search(text):
        raise ConfigError(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'not valid TOML: {error}; lines look like buffer_size = "4MiB" or flow_control = true'
        ) from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except ValueError:
        raise ConfigError("a number in it has thousands of digits, which no setting does") from None


def _read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ConfigError("not UTF-8 text; save the file as UTF-8") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read the config file: {cause}") from None
    if len(text) > _MOST_CHARACTERS:
        raise ConfigError(f"larger than {_MOST_CHARACTERS >> 20} MiB; is it a config file?")
    return text
