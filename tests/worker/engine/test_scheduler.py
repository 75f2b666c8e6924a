"""The scheduler and the cache, on a memory that holds tokens instead of tensors."""

from collections import defaultdict

import pytest
from hypothesis import given, strategies as st

from model_worker.engine.scheduler import Scheduler, Sequence, Widths
from model_worker.kv.prefix_cache import PrefixCache


class Memory:
    """Sequences of cells. A cell is a list that holds its token, so sharing is identity."""

    def __init__(self, recurrent):
        self.sequences, self.recurrent = defaultdict(list), recurrent
        self.files = {}

    def filled(self):
        return len({id(cell) for cells in self.sequences.values() for cell in cells})

    def read(self, seq_id):
        return [cell[0] for cell in self.sequences[seq_id]]

    def reserve(self, cells):
        assert cells >= self.filled()

    def shortest(self, seq_id):
        return len(self.sequences[seq_id]) if self.recurrent else 0

    def copy(self, source, target, length):
        assert not self.sequences[target] and length >= self.shortest(source)
        self.sequences[target] = self.sequences[source][:length]

    def cut(self, seq_id, length):
        assert length == 0 or length >= self.shortest(seq_id)
        del self.sequences[seq_id][length:]

    def tokens(self, owner):
        return self.files.get(owner, [])

    def save(self, owner, seq_id, tokens, used_ns):
        assert tokens == self.read(seq_id)
        if owner[1]:
            self.files[owner] = list(tokens)

    def restore(self, owner, seq_id):
        self.sequences[seq_id] = [[token] for token in self.files[owner]]
        return list(self.files[owner])


class World:
    def __init__(
        self, capacity=1000, slots=40, width=16, recurrent=False, aligned=False, dense=False
    ):
        self.memory = Memory(recurrent)
        self.cache = PrefixCache(
            self.memory, self.memory, capacity=capacity, slots=slots, checkpointed=recurrent
        )
        self.scheduler = Scheduler(
            self.cache, Widths.all(width), concurrency=slots // 2, aligned=aligned, dense=dense
        )
        self.limits, self.finished, self.evaluated = {}, [], 0

    def submit(self, name, tokens, reply=1, store=None, checkpoints=(), background=False):
        seq = Sequence(
            (name, store), list(tokens), checkpoints=dict(checkpoints), background=background
        )
        self.limits[seq] = len(seq.tokens) + reply
        self.scheduler.submit(seq)
        return seq

    def step(self):
        batch = self.scheduler.next_batch()
        assert 0 < sum(batch.values()) <= self.scheduler.width
        for seq, size in batch.items():
            assert self.memory.read(seq.slot.seq_id) == seq.tokens[: seq.evaluated]
            tokens = seq.tokens[seq.evaluated : seq.evaluated + size]
            self.memory.sequences[seq.slot.seq_id] += [[token] for token in tokens]
            self.cache.extend(seq.slot, tokens)
            self.evaluated += size
        assert self.memory.filled() == self.cache.capacity - self.cache.free <= self.cache.capacity
        for seq in [seq for seq in batch if not seq.pending]:
            seq.tokens.append(len(seq.tokens) % 3)
            if len(seq.tokens) == self.limits[seq]:
                self.scheduler.remove(seq)
                self.finished.append(seq)
        return batch

    def run(self):
        while self.scheduler.active or self.scheduler.waiting:
            self.step()


arrivals = st.tuples(
    st.sampled_from("abcde"),
    st.lists(st.tuples(st.integers(0, 2), st.integers(1, 50)), min_size=1, max_size=3),
    st.integers(1, 50),
    st.integers(0, 12),
    st.booleans(),
)


@given(st.lists(arrivals, max_size=14), st.booleans(), st.booleans(), st.sampled_from([4, 16]))
def test_whatever_fits_the_pool_finishes_and_sees_only_its_own_tokens(
    arrivals, recurrent, aligned, slots
):
    world = World(capacity=200, slots=slots, recurrent=recurrent, aligned=aligned)
    for name, runs, reply, steps, background in arrivals:
        tokens = [token for token, length in runs for _ in range(length)]
        stops = {len(tokens) - 1: "checkpoint"} if recurrent and len(tokens) > 1 else {}
        world.submit(name, tokens, reply, "db" if name < "c" else None, stops, background)
        for _ in range(steps):
            if len(world.finished) < len(world.limits):
                world.step()
    world.run()
    assert len(world.finished) == len(arrivals)


def test_a_prefix_is_evaluated_and_held_once_when_requests_arrive_together():
    world = World()
    for n in range(16):
        world.submit(f"c{n}", [*range(200), *[1000 + n] * 10])
    world.run()
    assert world.evaluated == world.memory.filled() == 200 + 16 * 10


def test_a_short_prompt_does_not_wait_for_a_long_one():
    world = World()
    long, short = world.submit("long", range(800)), world.submit("short", [9] * 10)
    world.step()
    world.step()
    assert world.finished == [short] and long.pending > 700


def test_a_reply_advances_in_every_step_of_a_prefill():
    world = World()
    talking = world.submit("talking", [7], reply=30)
    world.step()
    world.submit("long", range(800))
    assert all(talking in world.step() for _ in range(29))


def test_the_least_recently_used_conversation_is_evicted_and_comes_back_from_disk():
    world = World(capacity=250)
    for name in (1, 2, 3):
        world.submit(name, [name] * 100, store="db")
        world.run()
    assert [slot.owner[0] for slot in world.cache.slots] == [2, 3]
    again = world.submit(1, [1] * 110, store="db")
    world.run()
    assert again.cached == 100


def test_the_youngest_is_paused_when_replies_fill_the_pool():
    world = World(capacity=200)
    old, young = (world.submit(name, [name + 5] * 40, reply=150) for name in (0, 1))
    while young.slot or not young.last_turn:
        world.step()
    assert old.slot and list(world.scheduler.waiting) == [young]
    world.run()
    assert world.finished == [old, young]


def test_small_prompts_cannot_starve_a_large_one():
    world = World(capacity=300)
    first, large = world.submit("first", [5] * 20, reply=20), world.submit("large", [6] * 280)
    later = world.submit("later", [7] * 20, reply=20)
    world.run()
    assert world.finished == [first, large, later]


def steps_until(world, seq):
    batches = []
    while seq not in world.finished:
        batches.append(world.step())
    return batches


def test_interactive_work_has_its_batches_to_itself():
    world = World()
    for n in range(8):
        world.submit(n, [n + 10] * 50, reply=20, background=True)
    world.step()
    urgent = world.submit("urgent", [5] * 32, reply=10)
    assert [list(batch) for batch in steps_until(world, urgent)] == [[urgent]] * 11


@pytest.mark.parametrize("room", [{"slots": 4}, {"capacity": 200}])
def test_interactive_work_takes_the_place_of_background_work(room):
    world = World(**room)
    behind = [world.submit(n, [n + 10] * 50, reply=40, background=True) for n in range(2)]
    for _ in range(10):
        world.step()
    urgent = world.submit("urgent", [5] * 60)
    assert len(steps_until(world, urgent)) == 4
    world.run()
    assert world.finished == [urgent, *behind]


def test_interactive_work_takes_over_a_prefix_that_background_work_is_reading():
    world = World()
    behind = world.submit("behind", [*range(320), 1000], background=True)
    world.step()
    urgent = world.submit("urgent", [*range(320), 1001])
    world.run()
    assert world.finished == [urgent, behind] and world.evaluated == 322


@pytest.mark.parametrize("slots", [4, 40], ids=["waiting", "running"])
def test_background_work_finishes_under_endless_interactive_work(slots):
    world = World(slots=slots)
    behind = world.submit("behind", [9] * 20, reply=5, background=True)
    for step in range(600):
        while len(world.scheduler.active) + len(world.scheduler.waiting) < 5:
            world.submit(len(world.limits), [step + 10] * 3, reply=7)
        world.step()
    assert behind in world.finished


def test_with_dense_attention_long_prompts_take_turns_but_wait_only_so_long():
    world = World(capacity=8000, width=256, dense=True)
    first, second = (world.submit(n, [n] * 2000, reply=200) for n in range(2))
    short = world.submit("short", [7] * 100)
    assert all(second not in batch for batch in steps_until(world, short))
    together = [second in batch for batch in steps_until(world, first)]
    assert not any(together[:50]) and all(together[70:])
