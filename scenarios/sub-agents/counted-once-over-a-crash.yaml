# A crash between a sub-agent's end and its result's commit does not count its tokens twice.
loopl: 1
tools:
  clerk: {agent: {}}
  look: {returns: seen, takes: 1}
hooks:
  - {on: AfterToolCallEvent, tool: clerk, takes: 5}
model:
  - call: [look, clerk: {task: Go.}]
  - {say: Fine., takes: 1, usage: {output_tokens: 7}}
  - Done.
steps:
  - prompt: Go.
  - crash: {at: 3}
  - restart
  - resume
expect:
  - Finished: {conversation: clerk/1}
  - Finished: {conversation: default, output_tokens: 7}
