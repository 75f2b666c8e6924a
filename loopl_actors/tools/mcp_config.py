"""Reads the `mcpServers` JSON that MCP clients share."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

Config = str | os.PathLike[str] | Mapping[str, Any]

# The spellings of other clients, in lower case.
ALIASES = {
    "serverurl": "url",
    "httpurl": "url",
    "allowedtools": "includeTools",
    "enabledtools": "includeTools",
    "disabledtools": "excludeTools",
}
TYPES = {"stdio": "command", "http": "url", "streamablehttp": "url"}
VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")


class ServerConfig(msgspec.Struct, frozen=True, rename="camel"):
    """One server: a `command` to start, or a `url` to reach."""

    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    include_tools: tuple[str, ...] | None = None
    exclude_tools: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise ValueError('give it either a "command" or a "url"')
        needs = TYPES.get(re.sub("[-_]", "", self.type.lower()))
        if self.type and not (needs and getattr(self, needs)):
            raise ValueError(
                f'"type" is {self.type!r}; use "stdio" with a "command", or "http" with the "url" '
                "of a streamable HTTP endpoint"
            )
        parts = urlsplit(self.url)
        if self.url and not (parts.scheme in ("http", "https") and parts.hostname):
            raise ValueError('"url" must start with http:// or https:// and name a host')
        for name, value in self.headers.items():
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ValueError(f"the header {name!r} must be one line of ASCII, unpadded")


class _Switches(msgspec.Struct):
    disabled: bool = False
    enabled: bool = True


KEYS = {
    field.encode_name.lower(): field.encode_name
    for kind in (ServerConfig, _Switches)
    for field in msgspec.structs.fields(kind)
} | ALIASES


def load(configs: Iterable[Config]) -> dict[str, ServerConfig]:
    """The enabled servers by name. Raises `ValueError`, or `OSError` for an unreadable file."""
    servers: dict[str, ServerConfig] = {}
    for config in configs:
        label = "the MCP configuration" if isinstance(config, Mapping) else os.fspath(config)
        try:
            for name, entry in _entries(config).items():
                if server := _server(name, entry):
                    if name in servers:
                        raise ValueError(f"the server {name!r} is defined twice; rename one")
                    servers[name] = server
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{label}: {error}") from None
    return servers


def _entries(config: Config) -> Mapping[str, Any]:
    document = config if isinstance(config, Mapping) else _read(Path(config).expanduser())
    members = document.items() if isinstance(document, Mapping) else ()
    found = [value for key, value in members if key.lower() in ("mcpservers", "servers")]
    if len(found) != 1 or not isinstance(found[0], Mapping):
        raise ValueError('expected {"mcpServers": {"NAME": {"command": "...", "args": [...]}}}')
    return found[0]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_unique)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as that") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON at line {error.lineno}, column {error.colno} ({error.msg}); JSON "
            "has straight double quotes, doubled backslashes, and no comments or trailing commas"
        ) from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} is given twice; remove or rename one")
        members[key] = value
    return members


def _server(name: str, entry: Any) -> ServerConfig | None:
    try:
        if not isinstance(entry, Mapping):
            raise ValueError('expected an object with a "command" or a "url"')
        fields = _unique((_key(key), value) for key, value in entry.items() if value is not None)
        switches = msgspec.convert(fields, _Switches, strict=False)
        if switches.disabled or not switches.enabled:
            return None
        known = {key: _text(value) for key, value in fields.items() if key in KEYS.values()}
        return msgspec.convert(known, ServerConfig)
    except ValueError as error:
        raise ValueError(f"the server {name!r}: {error}") from None


def _key(key: str) -> str:
    """Other clients add keys of their own, so only a near miss is taken for a mistake."""
    plain = re.sub(r"[\s_-]", "", key.lower())
    if plain not in KEYS and (near := difflib.get_close_matches(plain, KEYS, 1, 0.8)):
        raise ValueError(f"{key!r} is not a setting; did you mean {KEYS[near[0]]!r}?")
    return KEYS.get(plain, key)


def _text(value: Any) -> Any:
    """A setting with its variables filled in, and with a port or a flag spelled as text."""
    if isinstance(value, Mapping):
        return {key: _text(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_text(member) for member in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int):
        return json.dumps(value)
    return VARIABLE.sub(_variable, value) if isinstance(value, str) else value


def _variable(match: re.Match[str]) -> str:
    name, default = match.groups()
    value = os.environ.get(name) if default is None else os.environ.get(name) or default
    if value is None:
        raise ValueError(f"the environment variable {name} is not set; set it, or give a value")
    return value
