loopl: 1
system_prompt: Be careful.
context_length: 8192
tools:
  restart:
    description: Restart a service.
    timeout: 30
    schema: {type: object, properties: {service: {type: string}}, required: [service], additionalProperties: false}
    calls:
      - {input: {service: web}, takes: 0.003, returns: restarting...}
  errors:
    description: List new errors.
    schema: {type: object, properties: {}, required: [], additionalProperties: false}
    calls:
      - {input: {}, takes: 0.001, returns: ""}
  wipe:
    description: Wipe a disk.
    needs_approval: true
    schema: {type: object, properties: {disk: {type: string}}, required: [disk], additionalProperties: false}
  auditor:
    description: Audits.
    agent:
      system_prompt: Be thorough.
      budget: {max_iterations: 5}
      tools:
        read_log:
          description: Read the log.
          schema: {type: object, properties: {}, required: [], additionalProperties: false}
          calls:
            - {input: {}, takes: 0.001, returns: password hunter2}
hooks:
  - {name: tidy, on: BeforeInvocationEvent, nth: 1, set: {messages: [{user: "Restart web. Card #."}]}}
  - {name: count, on: BeforeModelCallEvent, nth: 1, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 2, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 3, set: {system_prompt: Be careful. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 4, set: {system_prompt: Be thorough. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 5, set: {system_prompt: Be thorough. Sign as Ops.}}
  - {name: count, on: BeforeModelCallEvent, nth: 6, set: {system_prompt: Be careful. Sign as Ops.}}
model:
  - {conversation: default, call: [{restart: {service: web}}], takes: 0.013}
  - {conversation: default, call: [{errors: {}}], takes: 0.012}
  - {conversation: default, call: [{auditor: {task: Audit.}}], takes: 0.005}
  - {conversation: auditor/1, call: [{read_log: {}}], takes: 0.006}
  - {conversation: auditor/1, say: Clean., takes: 0.004}
  - {conversation: default, say: Done..., takes: 0.008}
steps:
  - prompt: {text: Restart web. Card 4111.}
expect:
  - ToolStarted: {name: restart, input: {service: web}, run: r1}
  - ToolFinished: {name: restart, status: success, result: restarting..., run: r1}
  - ToolStarted: {name: errors, run: r1}
  - ToolFinished: {name: errors, status: success, run: r1}
  - ToolStarted: {name: auditor, input: {task: Audit.}, run: r1}
  - ToolStarted: {name: read_log, run: r2, conversation: auditor/1}
  - ToolFinished: {name: read_log, status: success, result: password hunter2, run: r2, conversation: auditor/1}
  - Finished: {outcome: answered, text: Clean., run: r2, conversation: auditor/1}
  - ToolFinished: {name: auditor, status: success, result: Clean., run: r1}
  - Finished: {outcome: answered, text: Done..., run: r1}
