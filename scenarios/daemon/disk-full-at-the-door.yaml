# A prompt is accepted only once it is in the store.
loopl: 1
steps:
  - disk: full
  - prompt: Hi
watch: [Accepted, ModelCalled]
expect:
  - ForceStop: {outcome: failed, reason: store_error}
