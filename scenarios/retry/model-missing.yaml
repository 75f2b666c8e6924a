# A missing or corrupt model fails at once.
loopl: 1
model:
  - raise: {ModelUnavailableError: there is no model.gguf}
steps:
  - prompt: Hi
watch: Throttle
expect:
  - ForceStop: {outcome: failed, cause: ModelUnavailableError, summary: ...model.gguf..., at: 0}
