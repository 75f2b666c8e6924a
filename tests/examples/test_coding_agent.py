import json

import pytest

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project" / "src").mkdir(parents=True)
    (tmp_path / "project" / "src" / "a.py").write_text("one = 1\n")
    (tmp_path / "project-secrets").mkdir()
    (tmp_path / "project-secrets" / "key.py").write_text("hunter2")
    (tmp_path / "link").symlink_to("project")
    return tmp_path / "link"


@pytest.fixture
def work(start, project):
    def work(*calls, typed=""):
        program = start("coding_agent.py", project, json.dumps(calls))
        output = program.finish(typed)
        assert program.returncode == 0, output
        return output, json.loads(output.splitlines()[-1])

    return work


def write(path, content="new"):
    return ["write", {"path": path, "content": content}]


def test_globs_reads_and_writes_only_what_is_approved(work, project):
    output, results = work(
        ["glob", {"pattern": "**/*.py"}],
        ["read", {"path": "src/a.py"}],
        write("src/a.py", "refused\x1b[2J"),
        write("new/b.py", "two = 2\n"),
        write("unanswered.py"),
        typed="no\r\nYes\r\n",
    )
    assert results[:2] == [["success", '["src/a.py"]'], ["success", "one = 1\n"]]
    assert [status for status, _ in results[2:]] == ["error", "success", "error"]
    files = {path.name: path.read_text() for path in project.rglob("*.py")}
    assert files == {"a.py": "one = 1\n", "b.py": "two = 2\n"}
    assert "refused\\u001b[2J" in output
    assert "\x1b" not in output


@pytest.fixture
def ways_out(project, tmp_path):
    secrets = tmp_path / "project-secrets"
    links = {"out": secrets, "key.py": secrets / "key.py", "dangling": secrets / "new"}
    for name, target in (links | {"loop": "loop"}).items():
        (project / name).symlink_to(target)
    return [
        "../project-secrets/key.py",
        "missing/../../project-secrets/key.py",
        str(secrets / "key.py"),
        "out/key.py",
        "key.py",
        "dangling",
        "loop/../out/key.py",
    ]


def test_reads_nothing_outside(work, ways_out):
    _, results = work(*(["read", {"path": path}] for path in ways_out))
    assert all(status == "error" and "symlinks" in text for status, text in results)


def test_writes_nothing_outside_even_if_approved(work, ways_out, tmp_path):
    _, results = work(*map(write, ways_out), typed="y\n" * len(ways_out))
    assert all(status == "error" and "symlinks" in text for status, text in results)
    assert [path.read_text() for path in (tmp_path / "project-secrets").iterdir()] == ["hunter2"]


def test_lists_nothing_outside(work, ways_out, tmp_path):
    patterns = ["**/*", "*/*", "../*/*", "*/../../*/*", "out/*", f"{tmp_path}/*/*"]
    _, results = work(*(["glob", {"pattern": pattern}] for pattern in patterns))
    assert results[:2] == [["success", '["src/a.py"]']] * 2
    assert [status for status, _ in results[2:]] == ["error"] * 4


def test_a_halt_is_a_failure(start, project):
    program = start("coding_agent.py", project, json.dumps([["read", {"path": "src/a.py"}]] * 3))
    assert program.finish().count("[read: success]") == 2
    assert program.returncode == 1


def test_writes_the_lines_that_it_showed_and_keeps_the_form_of_the_file(work, project):
    (project / "w.py").write_bytes(b"\xef\xbb\xbfone = 1\r\n")
    output, _ = work(write("w.py", "# note\rtwo = 2\n"), typed="y\n")
    assert "# note\ntwo = 2" in output
    assert (project / "w.py").read_bytes() == b"\xef\xbb\xbf# note\r\ntwo = 2\r\n"
