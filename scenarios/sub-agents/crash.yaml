# After a crash the parent rejoins its child, whose finished work is not done again.
loopl: 1
tools:
  research:
    agent: {tools: {search: found}}
model:
  - call: {research: {task: Find it.}}
  - call: search
  - {prefill: 60}
  - Here it is.
  - Done.
steps:
  - prompt: Go.
  - crash: {at: 5}
  - restart
  - resume: default
expect:
  - ToolRan: search
  - Finished: {conversation: research/1, text: Here it is.}
  - Finished: {conversation: default, messages: [..., ..., {results: [Here it is.]}, ...]}
