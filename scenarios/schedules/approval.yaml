# Ticks are skipped while the last one waits for an approval, and go on once it is decided.
loopl: 1
tools: {deploy: {needs_approval: true}}
model: [call: deploy, Deployed., Nothing new.]
steps:
  - schedule: {text: Deploy if needed., schedule_id: deploy, every: 60}
  - decide: {allow: true, at: 200}
  - shutdown: {at: 250}
expect:
  - ApprovalNeeded: {name: deploy, at: 60}
  - Finished: {text: Deployed., run: "deploy@1970-01-01T00:01:00Z", at: 200}
  - Finished: {text: Nothing new., run: "deploy@1970-01-01T00:04:00Z", at: 240}
