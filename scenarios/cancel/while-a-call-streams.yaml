# A call that was still being written is dropped, so none is left without a result.
loopl: 1
tools: {erase: gone}
model:
  - {say: Erasing., call: erase, takes: 5}
steps:
  - prompt: Erase it.
  - stop: {on: ToolUseStream}
watch: [ToolStarted, ToolRan]
expect:
  - Finished: {reason: cancelled, messages: [{user: Erase it.}, {assistant: Erasing.}]}
