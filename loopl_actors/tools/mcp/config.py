"""Reads the `mcpServers` JSON that MCP clients share."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jsonc
import msgspec

from loopl_actors.tools.mcp.variables import Variables

Config = str | os.PathLike[str] | Mapping[str, Any]

# The spellings of other clients, in lower case.
ALIASES = {
    "serverurl": "url",
    "httpurl": "url",
    "environment": "env",
    "envfile": "envFile",
    "workingdirectory": "cwd",
    "isactive": "enabled",
    "tools": "includeTools",
    "allowedtools": "includeTools",
    "enabledtools": "includeTools",
    "disabledtools": "excludeTools",
    "blockedtools": "excludeTools",
    "deniedtools": "excludeTools",
}
TYPES = dict.fromkeys(("stdio", "local"), "command") | dict.fromkeys(
    ("http", "streamablehttp", "remote"), "url"
)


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
            entries, variables = _open(config)
            for name, entry in entries.items():
                if server := _server(name, entry, variables):
                    if name in servers:
                        raise ValueError(f"the server {name!r} is defined twice; rename one")
                    servers[name] = server
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{label}: {error}") from None
    return servers


def _open(config: Config) -> tuple[Mapping[str, Any], Variables]:
    if isinstance(config, Mapping):
        document, workspace = config, Path.cwd()
    else:
        path = Path(os.path.abspath(os.path.expanduser(config)))
        # Editors keep the file in a hidden folder of the workspace, such as .vscode.
        hidden = path.parent.name.startswith(".")
        document, workspace = _read(path), path.parent.parent if hidden else path.parent
    members = _members(document)
    # In an editor's general settings, the same things are under "mcp".
    members = _members(members.get("mcp")) | members
    found = [members[key] for key in ("mcpservers", "servers") if key in members]
    if len(found) != 1 or not isinstance(found[0], Mapping):
        raise ValueError('expected {"mcpServers": {"NAME": {"command": "...", "args": [...]}}}')
    inputs = map(_members, members["inputs"] if isinstance(members.get("inputs"), list) else ())
    return found[0], Variables(workspace, {str(i.get("id")): i.get("default") for i in inputs})


def _members(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, Mapping) else ()
    return _unique((_plain(key), member) for key, member in items)


def _plain(key: str) -> str:
    return re.sub(r"[\s_-]", "", key.lower())


def _read(path: Path) -> Any:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise ValueError('it is empty; list the servers under "mcpServers"')
        # jsonc drops one character of a comment's line end, so CRLF keeps the line numbers right.
        return jsonc.loads(re.sub(r"\r\n?|\n", "\r\n", text), object_pairs_hook=_unique)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as that") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON near line {error.lineno} ({error.msg}); JSON has straight double "
            "quotes and doubled backslashes"
        ) from None


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} is given twice; remove or rename one")
        members[key] = value
    return members


def _server(name: str, entry: Any, variables: Variables) -> ServerConfig | None:
    try:
        if not isinstance(entry, Mapping):
            raise ValueError('expected an object with a "command" or a "url"')
        fields = _unique((_key(key), value) for key, value in entry.items() if value is not None)
        switches = msgspec.convert(fields, _Switches, strict=False)
        if switches.disabled or not switches.enabled:
            return None
        return msgspec.convert(_settings(fields, variables), ServerConfig)
    except ValueError as error:
        raise ValueError(f"the server {name!r}: {error}") from None


def _settings(fields: dict[str, Any], variables: Variables) -> dict[str, Any]:
    env, env_file = fields.pop("env", {}), fields.pop("envFile", None)
    if not isinstance(env, Mapping):
        raise ValueError('"env" must be an object of names and values')
    if not isinstance(env_file, str | os.PathLike | None):
        raise ValueError('"envFile" must be the path of one file')
    variables = variables.of_server(env_file, env)
    known = {key: variables.fill(value) for key, value in fields.items() if key in KEYS.values()}
    match known:
        case {"command": [command, *args]} if isinstance(known.get("args", []), list):
            known |= {"command": command, "args": args + known.get("args", [])}
    for key in ("includeTools", "excludeTools"):
        if isinstance(names := known.get(key), str):
            known[key] = [name.strip() for name in names.split(",")]
    return known | {"env": variables.env}


def _key(key: str) -> str:
    """Our spelling of a key. Other clients have keys of their own, so only a typo is refused."""
    plain = _plain(key)
    if plain not in KEYS and (near := difflib.get_close_matches(plain, KEYS, 1, 0.8)):
        raise ValueError(f"{key!r} is not a setting; did you mean {KEYS[near[0]]!r}?")
    return KEYS.get(plain, key)
