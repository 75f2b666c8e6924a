# A test on the arguments, or a hook, decides which calls have to be approved.
loopl: 1
config: {tool_executor: sequential}
tools:
  deploy: {needs_approval: [to: production]}
  restart: {}
hooks:
  - {on: BeforeToolCallEvent, tool: restart, set: {needs_approval: true}}
model:
  - call: [deploy: {to: staging}, deploy: {to: production}, restart]
  - Done.
steps: [prompt: Ship it., decide: true, decide: false]
expect:
  - ToolRan: {input: {to: staging}}
  - ApprovalNeeded: {name: deploy, input: {to: production}}
  - ToolRan: {input: {to: production}}
  - ApprovalNeeded: restart
  - Finished: answered
