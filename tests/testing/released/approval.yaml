loopl: 1
config: {budget: {max_iterations: 20}, loop_detector: {halt: true}, retry: {initial_delay: 0.001}}
system_prompt: Be careful.
context_length: 8192
tools:
  restart:
    description: Restart a service.
    timeout: 30
    schema: {type: object, properties: {service: {type: string}}, required: [service], additionalProperties: false}
  errors:
    description: List new errors.
    schema: {type: object, properties: {}, required: [], additionalProperties: false}
  wipe:
    description: Wipe a disk.
    needs_approval: true
    schema: {type: object, properties: {disk: {type: string}}, required: [disk], additionalProperties: false}
    calls:
      - {input: {disk: sdb}, takes: 0.003, returns: wiped}
  auditor:
    description: Audits.
    agent:
      system_prompt: Be thorough.
      budget: {max_iterations: 5}
      tools:
        read_log:
          description: Read the log.
          schema: {type: object, properties: {}, required: [], additionalProperties: false}
hooks:
  - {name: count, on: BeforeModelCallEvent, nth: 1, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 2, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 3, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: guard, on: BeforeToolCallEvent, nth: 2, set: {cancel_tool: true}}
  - {name: count, on: BeforeModelCallEvent, nth: 4, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 5, set: {system_prompt: Be brief. Sign as Ops.}}
model:
  - {conversation: default, takes: 0.017, raise: {ModelThrottledError: busy}}
  - {conversation: default, think: Hm., call: [{wipe: {disk: sdb}}], usage: {input_tokens: 50, output_tokens: 9, cached_tokens: 0}, takes: 0.001}
  - {conversation: default, call: [{restart: {service: db}}], takes: 0.001}
  - {conversation: default, say: Wiped., takes: 0.001}
  - {conversation: other, say: Bye., takes: 0.001}
steps:
  - prompt: {text: Wipe sdb., context: {user: ann}}
  - decide: {allow: true, call: c1, at: 0.021}
  - prompt: {text: Thanks., system_prompt: Be brief., conversation: other, at: 0.027}
expect:
  - Throttle: {delay: 0.001, run: r1}
  - ApprovalNeeded: {name: wipe, input: {disk: sdb}, run: r1}
  - ToolStarted: {name: wipe, input: {disk: sdb}, run: r1}
  - ToolFinished: {name: wipe, status: success, result: wiped, run: r1}
  - ToolFinished: {name: restart, status: error, result: "Not run: it was denied.", run: r1}
  - Finished: {outcome: answered, text: Wiped., run: r1}
  - Finished: {outcome: answered, text: Bye., run: r2, conversation: other}
