"""The worker process. `LocalModel` starts it, with the descriptor of a socket as its argument."""

import os
import sys
import traceback

from model_worker.connection import Connection
from model_worker.server import serve

if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # Skips the interpreter's clean-up: the system frees gigabytes faster than llama.cpp does.
    os._exit(0)
