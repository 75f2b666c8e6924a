# An error that no retry would cure ends the run at once, with its cause. The conversation goes on.
loopl: 1
model:
  - raise: {ValueError: bad template}
  - Hello.
steps:
  - prompt: Hi
  - prompt: Hi again
watch: Throttle
expect:
  - ForceStop: {outcome: failed, cause: ValueError, summary: ...bad template..., at: 0}
  - Finished: {outcome: answered, text: Hello.}
