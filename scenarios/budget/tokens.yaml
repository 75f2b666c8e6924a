# Generated tokens are summed over the run.
loopl: 1
config: {budget: {max_generated_tokens: 100}}
tools: {a: ok, b: ok}
model:
  - {call: a, usage: {output_tokens: 60}}
  - {call: b, usage: {output_tokens: 60}}
steps:
  - prompt: Go.
expect:
  - ToolFinished: {name: a, status: success}
  - ToolFinished: {name: b, status: success}
  - Finished: {outcome: halted, reason: budget, output_tokens: 120}
