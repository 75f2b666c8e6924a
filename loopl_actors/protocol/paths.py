"""The cache folder, which the host and the worker share."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`LOOPL_CACHE`, or else the user's cache folder. It is absolute, and may not exist yet."""
    if chosen := os.environ.get("LOOPL_CACHE"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("loopl", appauthor=False)
