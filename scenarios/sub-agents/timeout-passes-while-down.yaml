# A sub-agent whose time ran out during the downtime is stopped before it does anything more.
loopl: 2
tools:
  research: {timeout: 100, agent: {tools: {deploy: {needs_approval: true}}}}
model:
  - call: {research: {task: Deploy it.}}
  - call: deploy
  - It took too long.
steps:
  - prompt: Go.
  - crash: {at: 60}
  - restart: {at: 500}
  - decide: true
  - resume
watch: ToolRan
expect:
  - Finished: {conversation: research/1, reason: cancelled, at: 500}
  - Finished: {messages: [..., ..., {results: [...timed out after 100 s...]}, ...], at: 500}
