"""The six timed workloads, with inputs drawn from a seed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from random import Random
from typing import Literal

from benchmarks import workload_tools
from benchmarks.task_format import Task

CITIES = """Accra Austin Berlin Bogota Cairo Chicago Delhi Denver Dublin Geneva Hanoi Havana Lagos
Lima Madrid Manila Milan Munich Osaka Oslo Perth Porto Prague Quito Riga Seoul Sydney Vienna"""
PRODUCTS = """backpack blanket candle chair compass drill hammer helmet kettle keyboard ladder
mirror monitor notebook pillow printer router shovel speaker stapler tent toaster umbrella wrench"""
ROLES = "api auth cache db edge mail proxy queue search web"
NAMES = "Amara Boris Chen Dalia Emeka Freya Goran Hana Ivan Jonas Keiko Luis Mona Nils Omar Priya"
SETTINGS = """listen_port worker_count read_timeout max_retries cache_size log_level queue_depth
thread_pool upload_limit session_ttl backup_days batch_rows sleep_seconds page_width font_scale
rate_burst part_total copy_lag disk_quota memory_megabytes poll_interval login_attempts token_length
image_quality audio_bitrate frame_skip grace_period lock_wait mail_hops color_value open_files
ping_delay forward_cap socket_backlog trace_sample clean_hour window_height zip_ratio alert_after
buffer_bytes chunk_lines start_time store_minutes flush_every group_fanout history_keep"""
TOPICS = """bridges volcanoes honeybees glaciers lighthouses railways vaccines tides deserts chess
telescopes libraries rainforests windmills earthquakes submarines comets pottery"""


@dataclass(frozen=True)
class Workload:
    """Tasks to time, after `setup`, which is not timed.

    A cold workload is timed from process start, so its setup runs in an earlier process.
    """

    tasks: list[Task]
    setup: list[Task] = field(default_factory=list)
    kit: str = "desk"
    shape: Literal["apart", "one conversation", "at once"] = "apart"
    cold: bool = False
    context: int = 8192
    max_tokens: int = 128  # So that one runaway reply cannot decide a workload.
    files: dict[str, str] = field(default_factory=dict)
    edited: dict[str, str] = field(default_factory=dict)


def lookups(random: Random) -> Iterator[Task]:
    """One-step tasks for each tool in turn, with no argument repeated for a long while."""
    cities, products = (random.sample(w, len(w)) for w in (CITIES.split(), PRODUCTS.split()))
    for city, product in zip(cities, products, strict=False):
        order = random.randrange(10_000, 100_000)
        host = f"{random.choice(ROLES.split())}-{random.randrange(10, 100)}"
        weather = ["What is the weather in {}?", "Get the current weather in {}."]
        status = ["What is the status of order {}?", "Check the shipping status of order {}."]
        stock = ["Check the stock of the product {}.", "How many units of {} are in stock?"]
        load = ["What is the CPU load of server {}?", "Get the CPU load of the server {}."]
        group = [
            ask(
                random, weather, workload_tools.get_weather, city, workload_tools.temperature(city)
            ),
            ask(
                random,
                status,
                workload_tools.get_order_status,
                order,
                workload_tools.carrier(order),
            ),
            ask(random, stock, workload_tools.check_stock, product, workload_tools.stock(product)),
            ask(random, load, workload_tools.get_cpu_load, host, workload_tools.load(host)),
        ]
        yield from random.sample(group, len(group))


def ask(random, wordings, tool, argument, fact) -> Task:
    call = (tool.name, {tool.schema["required"][0]: argument})
    return Task(random.choice(wordings).format(argument), [call], [str(fact)])


def share(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def short(random: Random, scale: float) -> Workload:
    warm_up, *tasks = islice(lookups(random), 1 + share(12, scale))
    return Workload(tasks, setup=[warm_up])


def elsewhere(random: Random, tasks: list[Task], count: int) -> list[str]:
    """Cities that none of the tasks names."""
    named = " ".join(task.prompt for task in tasks)
    return random.sample([city for city in CITIES.split() if city not in named], count)


def recall(prompt: str, city: str) -> Task:
    return Task(
        prompt,
        [(workload_tools.get_weather.name, {"city": city})],
        [str(workload_tools.temperature(city))],
    )


def long(random: Random, scale: float) -> Workload:
    """Every fifth task needs a city that the user named, in passing, four tasks earlier."""
    rounds, tasks = share(8, scale), []
    warm_up, *plain = islice(lookups(random), 1 + 4 * rounds)
    homes = zip(random.sample(NAMES.split(), rounds), elsewhere(random, plain, rounds), strict=True)
    for number, (name, city) in enumerate(homes):
        first, *others = plain[4 * number : 4 * number + 4]
        told = replace(first, prompt=f"{name} lives in {city}. {first.prompt}")
        tasks += [told, *others, recall(f"Get the weather in the city where {name} lives.", city)]
    return Workload(tasks, [warm_up], shape="one conversation", context=2048)


def crowd(random: Random, scale: float) -> Workload:
    return Workload(list(islice(lookups(random), share(16, scale))), shape="at once", cold=True)


def resume(random: Random, scale: float) -> Workload:
    """The question after the restart can be answered only from the conversation before it."""
    log = "\n".join(
        f"{random.choice(NAMES.split())} sent {random.randrange(2, 90)} boxes of "
        f"{random.choice(PRODUCTS.split())}s to {random.choice(CITIES.split())}."
        for _ in range(share(100, scale))
    )
    first, second = islice(lookups(random), 2)
    (city,) = elsewhere(random, [first, second], 1)
    setup = [
        Task(f"Here is this week's log.\n{log}\nThat was the log. {first.prompt}"),
        Task(f"I live in {city}. {second.prompt}"),
    ]
    task = recall("Get the weather in the city where I live.", city)
    return Workload([task], setup, shape="one conversation", cold=True)


def edit(random: Random, scale: float) -> Workload:
    """Given one prompt, SmolLM2 writes before it has read; given no numbers, it skips lines."""
    keys = random.sample(SETTINGS.split(), share(40, scale))
    values = {key: random.randrange(2, 900) for key in keys}
    key, value = random.choice(keys), random.randrange(1000, 10_000)
    before, after = (
        "\n".join(f"{n}. {k} = {v}" for n, (k, v) in enumerate(table.items(), 1))
        for table in (values, values | {key: value})
    )
    read = Task(
        f"Read the file limits.txt. What is {key} set to?", [("read_file", {})], [str(values[key])]
    )
    write = Task(
        f"Write the file limits.txt again with all of its {len(keys)} lines, "
        f"but with {key} = {value}.",
        [("write_file", {})],
    )
    return Workload(
        [read, write],
        [Task("Read the file hello.txt.")],
        kit="files",
        max_tokens=700,
        shape="one conversation",
        files={"limits.txt": before, "hello.txt": "Hello."},
        edited={"limits.txt": after},
    )


def chat(random: Random, scale: float) -> Workload:
    """Each essay is cut at the same length, so that both sides write as many tokens."""
    tasks = [
        Task(f"Write a long essay about {topic}.", says=[topic[:5]])
        for topic in random.sample(TOPICS.split(), share(3, scale))
    ]
    return Workload(tasks, [Task("Say hello.")], kit="none", max_tokens=160)


WORKLOADS: dict[str, Callable[[Random, float], Workload]] = {
    make.__name__: make for make in (short, long, crowd, resume, edit, chat)
}
