# A sub-agent's timeout counts from when it first began, so a restart gives it no more time.
loopl: 2
tools:
  research: {timeout: 100, agent: {tools: {build: {defer: 9000}}}}
model:
  - call: {research: {task: Build it.}}
  - call: build
  - It took too long.
steps:
  - prompt: Go.
  - crash: {at: 60}
  - restart: {at: 70}
  - resume
expect:
  - Finished: {conversation: research/1, reason: cancelled, at: 100}
  - Finished: {messages: [..., ..., {results: [...timed out after 100 s...]}, ...], at: 100}
