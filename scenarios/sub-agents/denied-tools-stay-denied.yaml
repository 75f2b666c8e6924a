# A child cannot use a tool that its parent's prompt was denied.
loopl: 1
tools:
  erase: gone
  helper:
    agent: {tools: {erase: gone, read: contents}}
model:
  - call: {helper: {task: Erase it.}}
  - call: erase
  - I cannot.
  - It cannot be done.
steps:
  - prompt: {text: Erase it., tools: [helper]}
watch: ToolRan
expect:
  - ModelCalled: {tools: [helper]}
  - ModelCalled: {tools: [read]}
  - ModelCalled: [..., ..., {results: [...no tool named 'erase'...]}]
  - Finished: {parent: default}
  - ModelCalled
  - Finished: answered
