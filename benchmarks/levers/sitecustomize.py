"""Python imports this as it starts, when this folder is on its path."""

import os
import sys

if "model_worker" in sys.orig_argv:
    from benchmarks import levers

    try:
        for lever in os.environ[levers.VARIABLE].split():
            levers.switch_off(lever).start()
    except Exception as error:  # Python would only print it, and the lever would stay on.
        sys.exit(f"a lever could not be switched off: {error!r}")
