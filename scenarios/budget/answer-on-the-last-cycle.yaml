# An answer that uses up the budget is still an answer.
loopl: 1
config: {budget: {max_iterations: 1, max_generated_tokens: 5}}
model:
  - {say: Hello., usage: {output_tokens: 9}}
steps:
  - prompt: Hi
expect:
  - Finished: answered
