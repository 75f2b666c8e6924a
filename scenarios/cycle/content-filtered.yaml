# A filtered reply is kept as it is. It is a halt, and its call gets a result without running.
loopl: 1
tools: {send: sent}
model:
  - {say: Here is how, call: send, stop_reason: content_filtered}
steps:
  - prompt: Tell me.
  - get_messages
watch: ToolRan
expect:
  - ToolFinished: {name: send, status: error, result: ...filtered...}
  - Finished: {outcome: halted, reason: content_filtered, stop_reason: content_filtered}
  - Messages: [{user: Tell me.}, {assistant: Here is how, call: [send]}, {results: [...filtered...]}]
