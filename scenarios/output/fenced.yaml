# JSON in a code fence is the output, and no correction is asked for.
loopl: 1
model: ["Here it is.\n```json\n{\"used\": 41}\n```"]
steps:
  - prompt: {text: How full?, run_id: r, output: {type: object, required: [used]}}
  - prompt: {text: How full?, run_id: r, output: {type: object, required: [used]}}
expect:
  - Finished: {output: {used: 41}, cycle_count: 1}
  - Finished: {output: {used: 41}}
