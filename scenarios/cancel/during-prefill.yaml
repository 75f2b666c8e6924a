# A stop does not wait for the first token.
loopl: 1
model:
  - {prefill: 20, say: Too late.}
steps:
  - prompt: Read all this.
  - stop: {at: 3}
watch: Text
expect:
  - Finished: {reason: cancelled, messages: [{user: Read all this.}], at: 3}
