# A hook that hangs fails its run at the timeout, and delays no other conversation.
loopl: 1
config: {hook_timeout: 5}
hooks:
  - {on: BeforeModelCallEvent, nth: 1, takes: 1000}
model: [Hello.]
steps:
  - prompt: {text: Hi, conversation: a}
  - prompt: {text: Hi, conversation: b}
expect:
  - Finished: {conversation: b, at: 0}
  - ForceStop: {conversation: a, reason: hook_error, summary: ...timed out..., at: 5}
