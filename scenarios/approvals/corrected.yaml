# A decision names its maker and corrects the call. The model is told what was changed.
loopl: 2
tools:
  send: {returns: sent, needs_approval: true}
model:
  - call: {send: {to: ann, text: Hi}}
  - Sent to Anna.
steps:
  - prompt: {text: Send it., context: {user: bo}}
  - decide: {allow: true, by: cy, arguments: {to: anna, text: Hi}}
  - get_decisions
expect:
  - ApprovalNeeded: {input: {to: ann, text: Hi}, context: {user: bo}}
  - ToolRan: {input: {to: anna, text: Hi}}
  - ToolFinished: {result: "[The approver corrected the arguments: set {\"to\":\"anna\"}.]\nsent"}
  - Finished: answered
  - Decisions: [{name: send, allow: true, by: cy}]
