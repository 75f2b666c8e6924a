# Agents nest only as deep as the limit.
loopl: 1
config: {limits: {max_agent_depth: 1}}
tools:
  manager:
    agent: {tools: {worker: {agent: {}}}}
model:
  - call: {manager: {task: Do it.}}
  - call: {worker: {task: You do it.}}
  - I did it myself.
  - Done.
steps:
  - prompt: Go.
expect:
  - ToolFinished: {name: worker, status: error, result: ...nest 1 deep...}
  - Finished: {conversation: manager/1}
  - ToolFinished: {name: manager, status: success}
  - Finished: answered
