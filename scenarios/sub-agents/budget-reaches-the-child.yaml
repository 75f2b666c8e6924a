# A child spends from its parent's budget.
loopl: 1
tools:
  research:
    agent: {tools: {search: nothing}}
model:
  - call: {research: {task: Find it.}}
  - call: [search: {page: 1}, search: {page: 2}]
steps:
  - prompt: {text: Go., budget: {max_tool_calls: 2}}
expect:
  - ToolRan: {input: {page: 1}}
  - Finished: {conversation: research/1, reason: budget}
  - Finished: {conversation: default, reason: budget, tool_calls: 2}
