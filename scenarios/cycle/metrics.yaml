# Throughput is reported tokens over model time. Loading, tools and approvals are not model time.
loopl: 1
tools:
  deploy: {returns: ok, takes: 30, needs_approval: true}
model:
  - {loading: 7, call: deploy, takes: 1, usage: {input_tokens: 100, output_tokens: 10}}
  - {say: Done., takes: 2, usage: {input_tokens: 130, cached_tokens: 110, output_tokens: 50}}
steps:
  - prompt: Deploy.
  - decide: {allow: true, on: ApprovalNeeded, after: 60}
expect:
  - Finished:
      input_tokens: 230
      cached_tokens: 110
      output_tokens: 60
      model_time_s: 3
      tokens_per_second: 20
      wall_time_s: 100
