"""The `${...}` variables and `envFile` of an MCP configuration."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from dotenv.parser import parse_stream

VARIABLE = re.compile(r"\$\{(env:|input:)?([^{}]+?)(?::-([^{}]*))?\}")


@dataclass(frozen=True)
class Variables:
    """`inputs` holds the defaults of a file's `inputs`, and `env` is one server's environment."""

    workspace: Path
    inputs: Mapping[str, Any]
    env: dict[str, Any] = field(default_factory=dict)

    def of_server(self, env_file: str | os.PathLike[str] | None, env: Mapping[str, Any]) -> Self:
        """Each value of `env` overrides the file's, and may use those before it."""
        own = replace(self, env=self._read(self.fill(env_file)) if env_file else {})
        for name, value in env.items():
            if value is not None:
                own.env[name] = own.fill(value)
        return own

    def fill(self, value: Any) -> Any:
        """A setting with its variables filled in, and with a port or a flag spelled as text."""
        if isinstance(value, Mapping):
            return {key: self.fill(member) for key, member in value.items() if member is not None}
        if isinstance(value, list | tuple):
            return [self.fill(member) for member in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, int | float):
            return json.dumps(value)
        return VARIABLE.sub(self._value, value) if isinstance(value, str) else value

    def _value(self, match: re.Match[str]) -> str:
        prefix, name, default = match.groups()
        if prefix == "input:":
            variable = f"MCP_INPUT_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
            value = os.environ.get(variable, self.inputs.get(name))
            missing = f"an editor would ask for {match[0]}; set {variable}, or give a value"
        else:
            sources = (os.environ, self.env) if prefix else (self._editors(), self.env, os.environ)
            value = next((source[name] for source in sources if name in source), None)
            missing = f"the environment variable {name} is not set; set it, or give a value"
        if (value := value if default is None else value or default) is None:
            raise ValueError(missing)
        return str(value)

    def _editors(self) -> dict[str, str]:
        return {
            "workspaceFolder": str(self.workspace),
            "workspaceRoot": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": os.path.expanduser("~"),
            "cwd": os.getcwd(),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def _read(self, name: str) -> dict[str, Any]:
        path = self.workspace / os.path.expanduser(name)
        try:
            with path.open(encoding="utf-8-sig") as file:
                lines = list(parse_stream(file))
        except (OSError, UnicodeDecodeError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise ValueError(f'its "envFile" {path} cannot be read: {why}') from None
        for line in lines:
            if line.error:
                raise ValueError(f"line {line.original.line} of {path} is not NAME=value")
        return {line.key: line.value for line in lines if line.key and line.value is not None}
