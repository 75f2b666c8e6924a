"""The optional SDKs, which are imported only by what uses them."""

import importlib
import shlex
import sys
from types import ModuleType

from loopl_actors.protocol.errors import LooplError

# By module. These are the extras of setup.cfg.
REQUIREMENTS = {
    "anthropic": "anthropic>=2.25,<3",
    "mcp": "mcp>=2.3,<3",
    "ollama": "ollama>=0.6.5,<0.7",
    "openai": "openai>=3.77,<4",
    "opentelemetry.trace": "opentelemetry-api>=1.45,<2",
    "psycopg": "psycopg[binary]>=3.3,<4",
}


class MissingExtraError(LooplError, ImportError):
    """An optional SDK cannot be imported. The message has the command that installs it."""


def require(module: str, feature: str, *names: str) -> ModuleType:
    """Import the SDK that a feature needs. `names` are ones that older releases of it lack."""
    try:
        sdk = importlib.import_module(module)
        for name in names:
            getattr(sdk, name)
    except (ImportError, AttributeError) as error:
        command = shlex.join([sys.executable, "-m", "pip", "install", REQUIREMENTS[module]])
        raise MissingExtraError(
            f"{feature} needs an optional package ({error}); install it with: {command}"
        ) from error
    return sdk
