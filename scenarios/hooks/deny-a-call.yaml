# A denied call does not run, and the model reads why. The other calls are not affected.
loopl: 1
tools: {erase: gone, read: contents}
hooks:
  - {on: BeforeToolCallEvent, tool: erase, set: {cancel_tool: Nothing may be erased.}}
model:
  - call: [erase, read]
  - I could only read.
steps:
  - prompt: Go.
expect:
  - ToolRan: read
  - Finished: {outcome: answered, messages: [..., ..., {results: [...Nothing may be erased., contents]}, ...]}
