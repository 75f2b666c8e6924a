"""Any order of senders, stops, restarts, erasures and mishaps of the store, on a real daemon."""

import tempfile
from pathlib import Path

from hypothesis import HealthCheck, Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.soak.senders import CONVERSATIONS, DELETIONS, IF_BUSY, USERS, Daemon

senders, conversations = st.sampled_from(USERS), st.sampled_from(CONVERSATIONS[:2])
prompts = st.lists(
    st.tuples(senders, conversations, st.sampled_from(IF_BUSY)), min_size=1, max_size=3
)


class AnyHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.daemon = Daemon(Path(self.folder.name))

    def teardown(self):
        with self.folder:
            self.daemon.finish()

    @initialize(prompts=prompts)
    def begin(self, prompts):
        self.prompt(prompts, wait=True)

    @rule(prompts=prompts, wait=st.booleans())
    def prompt(self, prompts, wait):
        for prompt in prompts:
            self.daemon.prompt(*prompt)
        if wait:
            self.daemon.wait_for_calls()

    @rule(sender=senders, conversation=conversations)
    def schedule(self, sender, conversation):
        self.daemon.schedule(sender, conversation)

    @rule(age=st.integers(0, 3))
    def resend(self, age):
        self.daemon.resend(age)

    @rule(allow=st.booleans())
    def decide(self, allow):
        self.daemon.decide(allow)

    @rule(sender=senders, conversation=conversations, stop=st.booleans())
    def forget(self, sender, conversation, stop):
        if stop:
            self.daemon.stop(sender, conversation)
            self.daemon.wait_for_calls()
        self.daemon.forget(conversation)

    @rule(down=st.booleans())
    def switch_model(self, down):
        self.daemon.switch_model(down)

    @rule(resume=st.booleans())
    def restart(self, resume):
        self.daemon.restart()
        if resume:
            self.daemon.resume()

    @rule()
    def read_and_back_up(self):
        self.daemon.read_and_back_up()

    @rule(sender=senders, conversation=conversations)
    def lock(self, sender, conversation):
        self.daemon.lock(sender, conversation)

    @rule(suffixes=st.sampled_from(DELETIONS))
    def delete(self, suffixes):
        self.daemon.delete(suffixes)

    @rule()
    def replace(self):
        self.daemon.replace()


TestAnyHistory = AnyHistory.TestCase
# The actions are seeded and the threads are not, so a failure could not be shrunk.
TestAnyHistory.settings = settings(
    max_examples=25,
    stateful_step_count=12,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
