# A model that is loading makes the request wait, with no retry.
loopl: 1
model:
  - {loading: 90, say: Hello.}
steps:
  - prompt: Hi
watch: Throttle
expect:
  - ModelLoading: {at: 0}
  - ModelLoading: {at: 90}
  - Finished: {outcome: answered, at: 90}
