"""llama-server, built from the llama.cpp revision that our worker runs."""

import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.support.llama_source import CACHE, llama_source

BUILD_FLAGS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]
LOG = CACHE / "llama-server.log"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def server_binary() -> Path:
    """The path of llama-server, which is built on first use, in several minutes."""
    source = llama_source()
    build = source.with_name(f"{source.name}-build")
    binary = build / "bin" / "llama-server"
    with FileLock(CACHE / "llama-server.lock"):
        if not binary.exists():
            cmake("-S", source, "-B", build, *BUILD_FLAGS)
            cmake("--build", build, "--target", "llama-server", "-j", str(os.cpu_count()))
    return binary


def template_flags(gguf: Path) -> list[str]:
    """A template in which the model can call tools and see marked results, with reasoning off."""
    from model_worker.llama import Vocabulary  # Not in the peer's process, which is timed.

    here = Path(__file__).parent
    metadata = Vocabulary.from_file(gguf).metadata
    if metadata["general.architecture"] != "smollm3":
        return ["--chat-template-file", str(here.parent / "model_worker/dialects/smollm2.jinja")]
    template = (here / "smollm3_calls.jinja").read_text() + metadata["tokenizer.chat_template"]
    return ["--chat-template", template, "--reasoning", "off"]


def cmake(*arguments: str | Path) -> None:
    subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    url: str

    def wait_until_ready(self) -> None:
        while self.process.poll() is None:
            try:
                DIRECT.open(f"{self.url}/health", timeout=5).close()
                return
            except OSError:
                time.sleep(0.01)
        raise RuntimeError(f"llama-server exited with {self.process.returncode}; see {LOG}")


@contextmanager
def launch(gguf: Path, flags: Sequence[str | Path] = (), **environment: str) -> Iterator[Server]:
    """Start the server on a free loopback port, without waiting for it, and stop it on exit."""
    binary, port = server_binary(), free_port()
    command = [binary, "--model", gguf, "--host", "127.0.0.1", "--port", str(port), *flags]
    with LOG.open("a") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=os.environ | environment
        )
    try:
        yield Server(process, f"http://127.0.0.1:{port}")
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
