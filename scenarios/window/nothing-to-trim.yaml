# A prompt that cannot fit by itself ends the run with an error that says what to do.
loopl: 1
model:
  - raise: ContextWindowOverflowError
steps:
  - prompt: A prompt longer than the whole context.
watch: ContextReduced
expect:
  - ForceStop: {outcome: failed, reason: context_overflow, summary: ...Shorten the prompt...}
