# A BeforeModelCall hook changes one request, and not the window.
loopl: 1
system_prompt: Be thorough.
tools: {read: ok, write: ok}
hooks:
  - on: BeforeModelCallEvent
    nth: 1
    set: {system_prompt: Be brief., tools: [read], messages: [user: Redacted.]}
model: [call: read, Done.]
steps:
  - prompt: A secret.
expect:
  - ModelCalled: {system_prompt: Be brief., tools: [read], messages: [{user: Redacted.}]}
  - ModelCalled: {system_prompt: Be thorough., tools: [read, write], messages: [{user: A secret.}, ..., ...]}
  - Finished: answered
