import json
import signal

import pytest

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def daemon(start, tmp_path):
    (tmp_path / "inbox").mkdir()
    return lambda *options, **variables: start("folder_daemon.py", tmp_path, *options, **variables)


def drop(folder, *expressions):
    calls = [["calculator", {"expression": expression}] for expression in expressions]
    (folder / "inbox" / "job.txt").write_text(json.dumps(calls))


def only_answer(folder):
    assert not [*folder.glob("inbox/*"), *folder.glob("active/*")]
    [answer] = (folder / "done").iterdir()
    return answer.read_text()


def test_answers_files_as_people_save_them(daemon, tmp_path):
    requests = {"a b\n.txt": b"\xef\xbb\xbfone\r\ntwo", "é" * 120: b"caf\xe9", "blank": b" \n"}
    for name, content in (requests | {".hidden": b"not yet", "empty": b""}).items():
        (tmp_path / "inbox" / name).write_bytes(content)
    program = daemon()
    endings = []
    while len(endings) < 3:
        endings.append(program.expect("-").split()[-1])
    program.send_signal(signal.SIGINT)
    assert (program.finish(), program.returncode) == ("", 0)
    assert sorted(endings) == ["answered", "answered", "empty"]
    answers = {path.read_text("utf-8") for path in (tmp_path / "done").iterdir()}
    assert answers > {"Echo: one\ntwo\n", "Echo: caf\ufffd\n"}
    assert {path.name for path in (tmp_path / "inbox").iterdir()} == {".hidden", "empty"}


def test_deleting_a_request_stops_it(daemon, tmp_path):
    drop(tmp_path, "until cancelled")
    program = daemon()
    program.expect("tool until cancelled")
    next(tmp_path.glob("active/*")).unlink()
    program.expect("job.txt cancelled")
    assert only_answer(tmp_path).strip()


def test_sigterm_lets_a_run_finish(daemon, tmp_path):
    drop(tmp_path, "until draining")
    program = daemon()
    program.expect("tool until draining")
    program.terminate()
    assert program.wait() == 0
    assert json.loads(only_answer(tmp_path)) == [["success", "51"]]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_keeps_the_result_of_a_tool(daemon, tmp_path, number):
    drop(tmp_path, "3 * 17")
    first = daemon("--drain", "0", MODEL_HANGS="1")
    first.expect("model hangs")
    first.send_signal(number)
    assert first.wait() == (0 if number == signal.SIGTERM else -number)
    assert not list(tmp_path.glob("done/*"))

    assert "job.txt answered" in daemon().stdout.readline()
    assert json.loads(only_answer(tmp_path)) == [["success", "51"]]


def test_a_tool_that_was_killed_does_not_run_again(daemon, tmp_path):
    drop(tmp_path, "until cancelled", "next")
    first = daemon()
    first.expect("tool until cancelled")
    first.kill()
    first.wait()

    second = daemon()
    assert second.expect("tool") == "tool next\n"
    second.expect("job.txt answered")
    killed, later = json.loads(only_answer(tmp_path))
    assert "may or may not have run" in killed[1]
    assert later == ["success", "51"]


def test_an_answer_that_could_not_be_filed_comes_from_the_store(daemon, tmp_path):
    (tmp_path / "inbox" / "job.txt").write_text("Hello")
    (obstacle := tmp_path / "done" / ".draft").mkdir(parents=True)
    first = daemon()
    assert "model echoes" in first.finish()
    assert first.returncode == 1
    obstacle.rmdir()

    assert "job.txt answered" in daemon().stdout.readline()
    assert only_answer(tmp_path) == "Echo: Hello\n"


def test_a_missing_model_costs_no_request(daemon, tmp_path):
    (request := tmp_path / "inbox" / "job.txt").write_text("Hello")
    program = daemon("--model", tmp_path / "missing.gguf", HF_HUB_OFFLINE="1")
    assert "ModelUnavailableError" in program.finish()
    assert program.returncode == 1
    assert request.exists()
