"""Thirty model-labelled tasks in five settings, written before any prompt was tuned.

In each setting the last two need a second call whose argument only the first result gives.
"""

from benchmarks.task_format import Task, offer, plain


def look_up(table, key, kind):
    for known, value in table.items():
        if plain(known) == plain(key):
            return value
    raise ValueError(f"there is no {kind} {key!r}")


@offer(path="The mount point, such as /home.")
def disk_free(path: str):
    """Get the free space on a volume."""
    return look_up({"/": "12 GB", "/var": "37 GB", "/home": "418 GB"}, path, "volume") + " free"


@offer(service="The name of the service.")
def service_host(service: str):
    """Find the host that a service runs on."""
    return look_up({"billing": "maple-7", "search": "birch-2"}, service, "service")


@offer(host="The name of the host.")
def host_load(host: str):
    """Get the CPU load of a host."""
    return look_up({"maple-7": "83%", "birch-2": "26%", "cedar-4": "59%"}, host, "host")


@offer(host="The name of the host.", delay_minutes="Minutes to wait first.")
def reboot_host(host: str, delay_minutes: int):
    """Schedule a reboot of a host."""
    host_load.function(host)
    return f"{host} will reboot in {delay_minutes} minutes"


@offer(order_id="The number of the order.")
def get_order(order_id: int):
    """Get the item and the tracking code of an order."""
    orders = {5512: "item: desk lamp; tracking code: ZK4481", 7730: "item: kettle; not shipped"}
    return look_up(orders, order_id, "order")


@offer(code="The tracking code.")
def track_parcel(code: str):
    """Find where a parcel is now."""
    return look_up({"ZK4481": "at the Leeds depot", "QB1207": "in Rotterdam"}, code, "parcel")


@offer(item="The name of the item.")
def get_price(item: str):
    """Get the price of an item."""
    return look_up({"kettle": "$34", "desk lamp": "$58", "toaster": "$41"}, item, "item")


@offer(order_id="The number of the order.", amount="The amount in dollars.")
def refund(order_id: int, amount: float):
    """Refund part or all of an order."""
    return f"refunded ${amount:.2f} on order {order_id}; reference R-9046"


@offer(room="The name of the room.")
def room_temperature(room: str):
    """Read the temperature of a room."""
    return look_up({"kitchen": "23 C", "garage": "9 C", "attic": "31 C"}, room, "room")


@offer(room="The name of the room.", on="True for on, false for off.")
def set_light(room: str, on: bool):
    """Switch the light in a room on or off."""
    return f"the {room} light is now {'on' if on else 'off'}"


@offer(pet="The name of the pet.")
def locate_pet(pet: str):
    """Find the room that a pet is in."""
    return look_up({"Biscuit": "garage", "Pepper": "attic"}, pet, "pet")


@offer(minutes="The length in minutes.", label="What the timer is for.")
def start_timer(minutes: int, label: str):
    """Start a countdown timer."""
    return f"timer {label!r} will ring in {minutes} minutes"


@offer(title="The title of the book.")
def find_book(title: str):
    """Get the catalogue number and the year of a book."""
    books = {"Emma": (3318, 1815), "Dracula": (6042, 1897), "Middlemarch": (2175, 1871)}
    return "catalogue number {}, published in {}".format(*look_up(books, title, "book"))


@offer(number="The catalogue number.")
def shelf_of(number: int):
    """Find the shelf that holds a book."""
    return look_up({3318: "shelf K14", 6042: "shelf B27", 2175: "shelf F63"}, number, "book")


@offer(number="The catalogue number.", days="How many days to hold it.")
def reserve_book(number: int, days: int):
    """Reserve a book."""
    shelf_of.function(number)
    return f"book {number} is held for {days} days"


@offer(day="The day of the week.")
def opening_hours(day: str):
    """Get the opening hours of the library."""
    if plain(day) == "sunday":
        raise ValueError("the library is closed on Sunday")
    return "open from 10:15 to 16:45"


@offer(flight="The flight number.")
def get_flight(flight: str):
    """Get the destination and the gate of a flight."""
    flights = {"LH402": "to Lisbon, gate 47", "BA117": "to Nairobi, gate 12"}
    return look_up(flights, flight, "flight")


@offer(city="The name of the city.")
def city_forecast(city: str):
    """Get tomorrow's weather in a city."""
    cities = {"Lisbon": "windy, 19 C", "Nairobi": "sunny, 27 C", "Zürich": "snow, 2 C"}
    return look_up(cities | {"Zurich": cities["Zürich"]}, city, "city")


@offer(amount="The sum of money.", source="Its currency code.", target="The wanted currency code.")
def convert_money(amount: float, source: str, target: str):
    """Convert money between currencies."""
    rates = {"USD": 1.0, "EUR": 0.8, "JPY": 150.0}
    value = amount / look_up(rates, source, "currency") * look_up(rates, target, "currency")
    return f"{value:g} {target}"


@offer(city="The name of the city.", nights="The number of nights.")
def book_hotel(city: str, nights: int):
    """Book a hotel room."""
    return f"booked {nights} nights in {city}; confirmation H-7731"


KITS = {
    "servers": [disk_free, service_host, host_load, reboot_host],
    "shop": [get_order, track_parcel, get_price, refund],
    "home": [room_temperature, set_light, locate_pet, start_timer],
    "library": [find_book, shelf_of, reserve_book, opening_hours],
    "travel": [get_flight, city_forecast, convert_money, book_hotel],
}


def call(tool, **arguments):
    return tool.name, arguments


TASKS = {
    "servers": [
        Task("How much space is left on /var?", [call(disk_free, path="/var")], ["37"]),
        Task("is cedar-4 busy? give me its cpu load", [call(host_load, host="cedar-4")], ["59"]),
        Task(
            "Reboot cedar-4 a quarter of an hour from now.",
            [call(reboot_host, host="cedar-4", delay_minutes=15)],
        ),
        Task("What does the abbreviation CPU stand for?", [], ["central processing unit"]),
        Task(
            "What is the CPU load of the host that runs the billing service?",
            [call(service_host, service="billing"), call(host_load, host="maple-7")],
            ["83"],
        ),
        Task(
            "Find the host of the search service, then reboot that host in 5 minutes.",
            [
                call(service_host, service="search"),
                call(reboot_host, host="birch-2", delay_minutes=5),
            ],
        ),
    ],
    "shop": [
        Task("Where is parcel QB1207?", [call(track_parcel, code="QB1207")], ["Rotterdam"]),
        Task(
            "What do the kettle and the toaster cost?",
            [call(get_price, item="kettle"), call(get_price, item="toaster")],
            ["34", "41"],
        ),
        Task(
            "Give $12.50 back on order 5512 and tell me the reference.",
            [call(refund, order_id=5512, amount=12.5)],
            ["9046"],
        ),
        Task(
            "What was in order 9999?",
            [call(get_order, order_id=9999)],
            ["no order|not |n't|unable|cannot"],
        ),
        Task(
            "Look up order 5512 and use its tracking code to tell me where the parcel is.",
            [call(get_order, order_id=5512), call(track_parcel, code="ZK4481")],
            ["Leeds"],
        ),
        Task(
            "What is the price of the item in order 7730?",
            [call(get_order, order_id=7730), call(get_price, item="kettle")],
            ["34"],
        ),
    ],
    "home": [
        Task("How warm is the kitchen?", [call(room_temperature, room="kitchen")], ["23"]),
        Task("Turn off the garage light.", [call(set_light, room="garage", on=False)]),
        Task("The rice needs 18 minutes. Time it for me.", [call(start_timer, minutes=18)]),
        Task("Thanks, that is all for today. Good night!", []),
        Task(
            "Find out which room Biscuit is in, then tell me the temperature of that room.",
            [call(locate_pet, pet="Biscuit"), call(room_temperature, room="garage")],
            ["9"],
        ),
        Task(
            "Switch on the light in whichever room Pepper is hiding in.",
            [call(locate_pet, pet="Pepper"), call(set_light, room="attic", on=True)],
        ),
    ],
    "library": [
        Task(
            "What is the catalogue number of Middlemarch?",
            [call(find_book, title="Middlemarch")],
            ["2175"],
        ),
        Task("Hold book 2175 for one week.", [call(reserve_book, number=2175, days=7)]),
        Task("When do you close on Tuesday?", [call(opening_hours, day="Tuesday")], ["16:45|4:45"]),
        Task(
            "Is the library open on Sunday?",
            [call(opening_hours, day="Sunday")],
            ["closed|not open"],
        ),
        Task(
            "Which shelf is Dracula on? You will need its catalogue number first.",
            [call(find_book, title="Dracula"), call(shelf_of, number=6042)],
            ["B27"],
        ),
        Task(
            "Look up Emma in the catalogue and then reserve it for 3 days.",
            [call(find_book, title="Emma"), call(reserve_book, number=3318, days=3)],
        ),
    ],
    "travel": [
        Task("Which gate does BA117 leave from?", [call(get_flight, flight="BA117")], ["12"]),
        Task("Will it snow in Zürich tomorrow?", [call(city_forecast)], ["snow"]),
        Task(
            "How many yen do I get for 40 US dollars?",
            [call(convert_money, amount=40, source="USD", target="JPY")],
            ["6000"],
        ),
        Task("How do you say 'thank you' in French?", [], ["merci"]),
        Task(
            "Check where flight LH402 goes, then get the weather forecast for that city.",
            [call(get_flight, flight="LH402"), call(city_forecast, city="Lisbon")],
            ["19|windy"],
        ),
        Task(
            "I am on flight BA117. Book me a hotel at its destination for 2 nights.",
            [call(get_flight, flight="BA117"), call(book_hotel, city="Nairobi", nights=2)],
        ),
    ],
}
