"""What `make run` asks pip to build, with stand-ins for pip and for each GPU's own programs."""

import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

PIP = 'echo "$CMAKE_ARGS|$*" >> calls'


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "setup.cfg"):
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    program(tmp_path / ".venv/bin/pip", PIP)
    program(tmp_path / ".venv/bin/loopl", "echo answered")
    for name in ("sed", "rm", "touch"):
        program(tmp_path / "bin" / name, f'exec {shutil.which(name)} "$@"')
    return tmp_path


def make(clone, *arguments):
    """Returns how it went, and the flags and arguments of each call of pip."""
    (clone / "calls").write_text("")
    env = {"PATH": str(clone / "bin"), "CMAKE_ARGS": "-DMINE=1", "GPU": "0"}
    env |= {"CUDA_HOME": str(clone / "cuda"), "ROCM_PATH": str(clone / "rocm")}
    command = [shutil.which("make"), "run", *arguments]
    done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
    return done, [line.split("|") for line in (clone / "calls").read_text().splitlines()]


@pytest.mark.parametrize(
    ("programs", "arguments", "flag"),
    [
        (["bin/nvidia-smi", "bin/nvcc"], [], "-DGGML_CUDA=ON"),
        (["bin/nvidia-smi", "cuda/bin/nvcc"], [], "-DGGML_CUDA=ON"),
        (["rocm/bin/rocminfo", "rocm/bin/hipcc"], [], "-DGGML_HIP=ON"),
        (["bin/nvidia-smi"], ["GPU=vulkan"], "-DGGML_VULKAN=ON"),
    ],
)
def test_it_builds_once_for_the_gpu_that_is_there(clone, programs, arguments, flag):
    for name in programs:
        program(clone / name, "true")
    done, [(flags, build), (_, install)] = make(clone, *arguments)
    assert (done.stdout, flags) == ("answered\n", f"-DMINE=1 {flag}")
    assert build.endswith(f"llama-cpp-python=={version('llama-cpp-python')}")
    assert "--force-reinstall --no-cache-dir" in build and "--editable" in install
    assert "CPU is used" not in done.stderr
    assert make(clone, *arguments)[1] == []


@pytest.mark.parametrize(("driver", "arguments"), [("exit 9", []), ("true", ["GPU=none"])])
def test_a_gpu_that_is_absent_or_unwanted_is_not_built_for(clone, driver, arguments):
    program(clone / "bin/nvidia-smi", driver)
    program(clone / "bin/nvcc", "true")
    done, [(flags, _)] = make(clone, *arguments)
    assert (done.stdout, flags) == ("answered\n", "-DMINE=1")
    assert "GPU" not in done.stderr


def test_a_missing_toolkit_is_named_and_used_once_it_is_there(clone):
    program(clone / "bin/nvidia-smi", "true")
    done, [(flags, _)] = make(clone)
    assert (done.stdout, flags) == ("answered\n", "-DMINE=1")
    assert "no nvcc" in done.stderr
    program(clone / "bin/nvcc", "true")
    assert make(clone)[1][0][0] == "-DMINE=1 -DGGML_CUDA=ON"


def test_an_unknown_gpu_is_refused(clone):
    done, calls = make(clone, "GPU=nvidia")
    assert (done.returncode, calls) == (2, [])
    assert "cuda, hip, vulkan or none" in done.stderr
