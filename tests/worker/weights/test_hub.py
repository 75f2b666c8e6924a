"""Models by hub name, against a loopback hub. The client reads its settings once a process."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from model_worker.weights import projectors
from tests.support.mock_hub import CHUNK, MockHub
from tests.support.toy_weights import write_toy

QWEN = "unsloth/Qwen3-4B-Instruct-2507-GGUF"
QWEN_FILE = "Qwen3-4B-Instruct-2507-Q4_K_M.gguf"
SMOL = "HuggingFaceTB/SmolLM3-3B"
SMOL_FILE = "SmolLM3-3B-Q4_K_M.gguf"
SCRIPT = """
import json, sys
from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.weights import resolve
events = []
try:
    result = str(resolve(sys.argv[1] if sys.argv[1:] else None, events.append))
except ModelUnavailableError as error:
    result = f"error: {error}"
print(json.dumps([result, [(event.stage, event.name, event.fraction) for event in events]]))
"""


def blob(name):
    return b"GGUF" + name.encode() * 1000


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    names = [QWEN_FILE, "Qwen3-4B-Instruct-2507-Q8_0.gguf", "README.md"]
    hub.repositories[QWEN] = {name: blob(name) for name in names}
    hub.repositories[SMOL] = contents(write_toy(tmp_path / "toy")) | {"onnx/model.onnx": b"x"}
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path / "cache"))
    yield hub
    hub.close()


def pull(*source):
    done = subprocess.run([sys.executable, "-c", SCRIPT, *source], capture_output=True, text=True)
    assert done.stderr == ""
    result, events = json.loads(done.stdout)
    assert "\n" not in result
    return result, events


def test_the_default_is_qwen_and_is_fetched_once(hub):
    path, events = pull()
    assert Path(path).read_bytes() == blob(QWEN_FILE)
    assert events[-1] == ["download", QWEN, 1.0]
    assert hub.downloads() == [QWEN_FILE]
    for _, address, headers in hub.requests:
        assert QWEN in address
        assert "agent/" not in headers["User-Agent"]
    hub.requests.clear()
    assert pull() == pull(f" {QWEN.upper()}:q4_k_m\n") == (path, [])
    assert hub.requests == []


def test_a_repositorys_projector_comes_with_its_model(hub):
    hub.repositories[QWEN] |= {name: blob(name) for name in ("mmproj-F32.gguf", "mmproj-F16.gguf")}
    path, events = pull(QWEN)
    assert hub.downloads() == [QWEN_FILE, "mmproj-F16.gguf"] and events[-1][2] == 1.0
    assert projectors.beside(Path(path)).read_bytes() == blob("mmproj-F16.gguf")
    assert pull(QWEN) == (path, [])


def test_progress_over_xet_moves_with_each_chunk(hub):
    """The hub sends each chunk only when the one before it has been reported."""
    chunks, reported = 8, threading.Semaphore()
    weights = hub.repositories[QWEN][QWEN_FILE] = b"GGUF".ljust(chunks * CHUNK, b"w")
    hub.xet, hub.before_chunk = True, lambda: reported.acquire(timeout=10)
    script = (
        "from model_worker.weights import resolve;"
        "resolve(None, lambda event: print(event.fraction or 0, flush=True))"
    )
    fractions = [0]
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        for fraction in map(float, process.stdout):
            if int(fraction * chunks) > int(fractions[-1] * chunks):
                reported.release()
            fractions.append(fraction)
    assert fractions == sorted(fractions)
    assert {int(fraction * chunks) for fraction in fractions} == set(range(chunks + 1))
    assert Path(pull()[0]).read_bytes() == weights
    assert hub.downloads() == []


@pytest.mark.parametrize("xet", [False, True])
def test_progress_counts_each_byte_of_several_files_once(hub, xet):
    hub.xet = xet
    parts = {f"big-0000{n}-of-00004.gguf": blob(str(n)) for n in range(1, 5)}
    hub.repositories["org/big"] = parts
    path, events = pull("org/big")
    assert contents(Path(path).parent) == parts
    fractions = [fraction for _, _, fraction in events if fraction]
    assert list(dict.fromkeys(fractions)) == [0.25, 0.5, 0.75, 1]
    assert {address.split("/")[1] for _, address, _ in hub.requests} <= {"api", "org", "xet"}


def test_a_refused_default_falls_back_and_keeps_to_it(hub):
    hub.faults[QWEN] = 403
    path, events = pull()
    assert path.endswith(SMOL_FILE)
    assert ["download", SMOL, 1.0] in events and events[-1] == ["import", SMOL, 1.0]
    assert "onnx/model.onnx" not in hub.downloads()
    assert "does not offer it (HTTP 403)" in pull(QWEN)[0]
    hub.faults.clear()
    assert pull() == (path, [])
    os.remove(path)
    assert pull()[0] == path


def test_a_fault_halfway_does_not_settle_the_default(hub, tmp_path):
    hub.faults[QWEN] = "cut"
    assert pull()[0].endswith(SMOL_FILE)
    assert QWEN_FILE in hub.downloads()
    assert not list(tmp_path.rglob("*.incomplete"))
    hub.faults.clear()
    assert pull()[0].endswith(QWEN_FILE)


def test_no_network(hub):
    hub.close()
    assert pull()[0].startswith(f"error: cannot download {QWEN} (")


def test_what_the_hubs_cache_holds_is_used_offline(hub, tmp_path, monkeypatch):
    pull(SMOL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("LOOPL_CACHE", str(tmp_path / "another"))
    hub.requests.clear()
    assert pull(f"{SMOL}:Q8_0")[0].endswith("SmolLM3-3B-Q8_0.gguf")
    assert "HF_HUB_OFFLINE is set" in pull(QWEN)[0]
    assert hub.requests == []


def test_a_fault_does_not_make_do_with_leftovers(hub, tmp_path):
    pull(f"{QWEN}:Q8_0")
    pull(f"{SMOL}:Q8_0")
    next(tmp_path.glob("hf/**/model-00002-of-00002.safetensors")).unlink()
    hub.faults.update({QWEN: 503, SMOL: 503})
    for source in (QWEN, SMOL):
        assert pull(source)[0].startswith(f"error: cannot download {source} (")


def test_every_part_of_a_split_gguf_is_fetched_and_a_cut_one_again(hub):
    parts = [f"Q6_K/big-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.repositories["org/big"] = {name: blob(name) for name in [*parts, "big-Q4_K_M.gguf"]}
    path, _ = pull("org/big:Q6_K")
    assert path.endswith(parts[0])
    second = Path(path.replace("00001", "00002"))
    second.write_bytes(b"GGUF")
    assert pull("org/big:Q6_K")[0] == path
    assert second.read_bytes() == blob(parts[1])
    assert hub.downloads() == [*parts, parts[1]]


def test_the_piece_of_a_killed_download_is_swept(hub, tmp_path):
    hub.faults[QWEN] = "stall"
    with subprocess.Popen([sys.executable, "-c", SCRIPT]) as process:
        stalled = hub.stalled.wait(60)
        process.kill()
    assert stalled and list(tmp_path.rglob("*.incomplete"))
    hub.faults.clear()
    assert Path(pull()[0]).read_bytes() == blob(QWEN_FILE)
    assert not list(tmp_path.rglob("*.incomplete"))


def test_an_unsupported_model_is_refused_before_its_weights(hub, tmp_path):
    hub.repositories["org/other"] = contents(write_toy(tmp_path / "other", model_type="gemma"))
    assert "'gemma' architecture" in pull("org/other")[0]
    assert not [name for name in hub.downloads() if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("source", "fault", "expected"),
    [
        ("org/absent", None, "does not offer it (HTTP 404)"),
        ("org/a--b", None, "not a valid hub name"),
        (f"{QWEN}:Q2_K", None, f"name one of {QWEN_FILE}, "),
        (QWEN, "gated", "is gated; accept its terms"),
        (QWEN, 503, "check the network and try again"),
    ],
)
def test_a_named_model_fails_in_one_line_and_never_falls_back(hub, source, fault, expected):
    hub.faults[QWEN] = fault
    assert expected in pull(source)[0]
    assert hub.downloads() == []
