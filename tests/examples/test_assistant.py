import json
import os

import pytest

from loopl_actors import Agent
from tests.cli.harness import loopl, start as start_loopl
from tests.support.mock_api import Refusal

pytestmark = pytest.mark.timeout(120)


def test_it_keeps_notes_a_job_and_an_approval_through_a_kill(start, tmp_path, api):
    os.mkfifo(tmp_path / "disk")
    store = tmp_path / "agent.db"
    api.replies += [Refusal(503, {"error": "down"})] * 9
    options = (tmp_path, "--backup", "cat disk", "--server", f"{api.url}/v1", "big")

    def send(conversation, user, *calls):
        words = "-c", conversation, "--context", json.dumps({"user": user}), "--retry", 60
        return start_loopl("send", json.dumps(calls), "--store", store, *words)

    def results(sender):
        return [content for _, content in json.loads(sender.communicate()[0])]

    (first := start("assistant.py", *options, "--user", "ana", "--user", "ben")).expect("Ready")
    note, add = ["keep_note", {"text": "I drink tea."}], ["add_item", {"name": "tea"}]
    with (
        send("ana", "ana", note, add, ["place_order", {}]) as shopper,
        send("ben", "ben", ["find_notes", {}], ["back_up", {}]) as keeper,
    ):
        approval_id = first.expect("loopl approve").split()[-1]
        next(line for line in keeper.stderr if "loopl deliver" in line)
        first.kill()
        first.wait()
        first.stdout.close()
        (tmp_path / "disk").write_text("Saved 3 files.\n")

        (second := start("assistant.py", *options, "--user", "ana")).expect("Ready")
        assert loopl("approve", approval_id, "--store", store).returncode == 0
        assert results(shopper) == ["The note is kept.", "Added tea.", "Ordered: tea"]
        assert results(keeper) == ["No note matches.", "Saved 3 files.\nExit status 0"]
    with Agent.connect(store) as agent:
        (morning,) = agent.schedules()
        assert (morning.context, morning.cron) == ({"user": "ana"}, "0 7 * * *")
        assert "I drink tea." in agent('[["find_notes", {}]]', context=morning.context).text
    second.terminate()
    assert second.wait() == 0 and api.bodies
