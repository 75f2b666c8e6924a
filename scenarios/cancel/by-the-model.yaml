# A model may itself report that it was cancelled. Its text is kept, and its calls do not run.
loopl: 1
tools: {erase: gone}
model:
  - {say: Erasing., call: erase, stop_reason: cancelled}
steps:
  - prompt: Erase it.
watch: ToolRan
expect:
  - Finished: {outcome: halted, stop_reason: cancelled, messages: [..., {assistant: Erasing.}]}
