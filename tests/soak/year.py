"""A scenario plays a year of a daily schedule, through both changes of daylight saving."""

import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from loopl_actors.testing import replay
from tests.soak.kit import Figure

START = datetime(2030, 1, 1, tzinfo=ZoneInfo("Europe/Oslo"))
STORY = f"""
loopl: 1
model: {{say: All is well., times: 365}}
steps:
  - set_clock: {START.isoformat()}
  - schedule: {{text: Check the disks., cron: 0 7 * * *, timezone: Europe/Oslo}}
  - shutdown: {{at: {365 * 86400}}}
expect:
"""


def check(folder):
    # Adding to a datetime keeps its time of day, whatever daylight saving does.
    mornings = (START + timedelta(days=day, hours=7) for day in range(365))
    times = [round(each.timestamp() - START.timestamp()) for each in mornings]
    assert {at % 86400 // 3600 for at in times} == {6, 7}
    expect = "".join(f"  - Finished: {{outcome: answered, at: {at}}}\n" for at in times)
    (path := folder / "year.yaml").write_text(STORY + expect)
    began, cpu = time.monotonic(), time.process_time()
    report = replay(path)
    assert report, str(report)
    return [
        Figure("seconds to play a year of a daily schedule", time.monotonic() - began, 5),
        Figure("seconds of CPU for that", time.process_time() - cpu),
    ]
