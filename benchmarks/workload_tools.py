"""The tools of the timed workloads. Each result follows from the arguments alone."""

import zlib
from pathlib import Path

from benchmarks.task_format import offer, plain

SKIES = ("sunny", "cloudy", "rainy", "foggy", "windy")
CARRIERS = ("DHL", "FedEx", "UPS", "PostNL", "GLS")


def figure(key, low, high):
    return low + zlib.crc32(str(plain(key)).encode()) % (high - low)


def temperature(city):
    return figure(city, 10, 35)


def carrier(order_id):
    return CARRIERS[figure(order_id, 0, len(CARRIERS))]


def stock(product):
    return figure(product, 100, 999)


def load(host):
    return figure(host, 10, 99)


@offer(city="The name of the city.")
def get_weather(city: str):
    """Get the current weather in a city."""
    return f"{city}: {temperature(city)} C, {SKIES[figure(city, 0, len(SKIES))]}"


@offer(order_id="The number of the order.")
def get_order_status(order_id: int):
    """Get the shipping status of an order."""
    return f"order {order_id} has shipped with {carrier(order_id)}"


@offer(product="The name of the product.")
def check_stock(product: str):
    """Count the units of a product in the warehouse."""
    return f"{product}: {stock(product)} units in stock"


@offer(host="The name of the server.")
def get_cpu_load(host: str):
    """Get the CPU load of a server."""
    return f"{host}: CPU load {load(host)}%"


def local(path):
    """The model may name any path; it gets only files in the run's own folder."""
    return Path("files", Path(path).name)


@offer(path="The name of the file.")
def read_file(path: str):
    """Read a text file."""
    return local(path).read_text()


@offer(path="The name of the file.", content="The whole new text of the file.")
def write_file(path: str, content: str):
    """Write a text file."""
    local(path).write_text(content)
    return f"saved {path}"


KITS = {
    "desk": [get_weather, get_order_status, check_stock, get_cpu_load],
    "files": [read_file, write_file],
    "none": [],
}
