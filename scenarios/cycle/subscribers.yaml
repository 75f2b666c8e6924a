# A subscriber gets the events of the conversation that it follows, and deltas only if it asks.
loopl: 1
model: [One., Two., Three.]
steps:
  - subscribe: {name: quiet, conversation: a}
  - prompt: {text: Hi, conversation: a}
  - subscribe: {name: eager, conversation: b, deltas: true}
  - prompt: {text: Hi, conversation: b}
  - unsubscribe: quiet
  - prompt: {text: Again, conversation: a}
expect:
  - Heard: {by: quiet, event: Accepted}
  - Heard: {by: quiet, event: MessageAdded}
  - Heard: {by: quiet, event: CycleStarted}
  - Heard: {by: quiet, event: ModelResponded}
  - Heard: {by: quiet, event: MessageAdded}
  - Finished: {text: One.}
  - Heard: {by: quiet, event: Finished}
  - Heard: {by: eager, event: Accepted}
  - Heard: {by: eager, event: MessageAdded}
  - Heard: {by: eager, event: CycleStarted}
  - Heard: {by: eager, event: Text}
  - Heard: {by: eager, event: ModelResponded}
  - Heard: {by: eager, event: MessageAdded}
  - Finished: {text: Two.}
  - Heard: {by: eager, event: Finished}
  - Finished: {text: Three.}
