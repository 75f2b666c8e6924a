# A run that finds no model is suspended with its queue. Its id runs it on, and repeats nothing.
loopl: 1
config: {retry: {max_attempts: 2}}
tools: {pay: paid}
model:
  - call: pay
  - {raise: ModelThrottledError, times: 2}
  - Paid.
  - Hello.
steps:
  - prompt: {text: Pay., run_id: pay, budget: {max_iterations: 2}}
  - prompt: {text: Hi, run_id: hi, on: Throttle}
  - get_runs: {at: 50}
  - prompt: {text: Pay., run_id: pay}
expect:
  - ToolRan: pay
  - ForceStop: {run: pay, reason: throttled, at: 4}
  - ForceStop: {run: hi, reason: throttled, at: 4}
  - Runs: [pay: suspended, hi: suspended]
  - Finished: {run: pay, text: Paid., cycle_count: 2, messages: [user: Pay., ..., ..., ...]}
  - Finished: {run: hi, text: Hello.}
