# With no reported usage there is no throughput: an estimate is never given as a measurement.
loopl: 1
model:
  - {say: Quite a few words that could be counted., takes: 2}
steps:
  - prompt: Hi
expect:
  - Finished: {outcome: answered, output_tokens: 0, tokens_per_second: null, model_time_s: 2}
