"""The soak's checks at a small size. They assert the promises; only the soak judges speed."""

from tests.soak import (
    children,
    crashes,
    forgets,
    inputs,
    million,
    replicas,
    scale,
    senders,
    stops,
    ticks,
    waiting,
    worker,
    year,
)


def test_a_killed_daemon_keeps_its_promises(tmp_path):
    crashes.check(tmp_path, kills=8)


def test_killed_children_cost_no_prompt_its_answer(tmp_path):
    children.check(tmp_path, kills=15)


def test_a_killed_worker_costs_no_prompt_its_terminal_event(tmp_path, tiny_gguf):
    worker.check(tmp_path, kills=3)


def test_stop_ends_a_run_in_every_state(tmp_path, tiny_gguf):
    stops.check(tmp_path, samples=2)


def test_threads_and_descriptors_stay_level(tmp_path):
    scale.check(tmp_path, conversations=400, active=200, runs=400)


def test_awkward_input_has_a_clear_outcome(tmp_path, tiny_gguf):
    inputs.check(tmp_path)


def test_senders_keep_their_work_whatever_happens_to_the_store(tmp_path):
    senders.check(tmp_path, actions=100)


def test_runs_are_stopped_while_conversations_are_forgotten(tmp_path):
    forgets.check(tmp_path, forgotten=100, megabytes=10)


def test_a_daily_schedule_keeps_its_hour_for_a_year(tmp_path):
    year.check(tmp_path)


def test_waiting_runs_go_on_waiting_after_a_restart(tmp_path):
    waiting.check(tmp_path, runs=250, schedules=120, rounds=1, idle_s=0)


def test_a_killed_daemon_repeats_no_tick_and_loses_no_result(tmp_path):
    ticks.check(tmp_path, kills=10)


def test_runs_of_every_kind_go_on_while_old_users_are_forgotten(tmp_path):
    million.check(tmp_path, runs=600, groups=3)


def test_replicas_keep_their_promises_through_every_kind_of_fault(tmp_path, postgres_server):
    sizes = {"faults": 4, "freeze_s": 1, "repeats": 1, "stops": 3}
    replicas.check(tmp_path, pause_s=0.4, flat_out_s=0.1, **sizes)
