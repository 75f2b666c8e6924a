"""Ten more model-labelled tasks, written after the prompts were tuned on those in `errands`."""

from benchmarks.task_format import Task, offer
from benchmarks.thirty_tasks import call, look_up


@offer(name="The full name of the person.")
def find_employee(name: str):
    """Get the staff number and the team of an employee."""
    staff = {"Ada Lovelace": (208, "Design"), "Luca Pacioli": (731, "Finance")}
    return "staff number {}, team {}".format(*look_up(staff, name, "employee"))


@offer(staff_number="The staff number.")
def holiday_balance(staff_number: int):
    """Get how many days of holiday an employee has left."""
    return look_up({208: "14 days", 731: "3 days", 455: "22 days"}, staff_number, "employee")


@offer(team="The name of the team.")
def team_channel(team: str):
    """Find the chat channel of a team."""
    return look_up({"Design": "#pixels", "Finance": "#ledger"}, team, "team")


@offer(channel="The channel, such as #general.", text="The message.")
def post_message(channel: str, text: str):
    """Post a message in a chat channel."""
    return f"posted in {channel}"


@offer(branch="The name of the branch.")
def latest_build(branch: str):
    """Get the number and the outcome of the latest build of a branch."""
    builds = {"main": "build 9120, passed", "release": "build 9087, failed"}
    return look_up(builds, branch, "branch")


@offer(build="The number of the build.")
def build_log(build: int):
    """Read the last line of a build's log."""
    logs = {9120: "all 412 tests passed", 9087: "test_checkout timed out", 8800: "disk is full"}
    return look_up(logs, build, "build")


@offer(build="The number of the build.", environment="staging or production.")
def deploy(build: int, environment: str):
    """Deploy a build."""
    build_log.function(build)
    return f"build {build} is live on {environment}"


@offer(environment="staging or production.")
def running_build(environment: str):
    """Get the number of the build that an environment runs."""
    return look_up({"staging": "9087", "production": "8800"}, environment, "environment")


KITS = {
    "office": [find_employee, holiday_balance, team_channel, post_message],
    "builds": [latest_build, build_log, deploy, running_build],
}

TASKS = {
    "office": [
        Task(
            "How much holiday does staff number 455 have left?",
            [call(holiday_balance, staff_number=455)],
            ["22"],
        ),
        Task("Which planet is closest to the sun?", [], ["Mercury"]),
        Task(
            "How many days off can Ada Lovelace still take?",
            [call(find_employee, name="Ada Lovelace"), call(holiday_balance, staff_number=208)],
            ["14"],
        ),
        Task(
            "Tell the Finance team in their channel that the audit is done.",
            [call(team_channel, team="Finance"), call(post_message, channel="#ledger")],
        ),
        Task(
            "See which team Luca Pacioli is in, and give me that team's channel.",
            [call(find_employee, name="Luca Pacioli"), call(team_channel, team="Finance")],
            ["ledger"],
        ),
    ],
    "builds": [
        Task(
            "Put build 9120 on staging, please.", [call(deploy, build=9120, environment="staging")]
        ),
        Task("Did the last build of main pass?", [call(latest_build, branch="main")], ["pass"]),
        Task(
            "Why did the latest build of the release branch fail?",
            [call(latest_build, branch="release"), call(build_log, build=9087)],
            ["checkout"],
        ),
        Task(
            "Deploy the newest build of main to production.",
            [call(latest_build, branch="main"), call(deploy, build=9120, environment="production")],
        ),
        Task(
            "Find out what production is running and read me that build's log.",
            [call(running_build, environment="production"), call(build_log, build=8800)],
            ["disk is full"],
        ),
    ],
}
