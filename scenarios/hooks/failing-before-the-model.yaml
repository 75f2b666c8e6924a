# The model is not called past a hook that raises, even if that is sys.exit().
loopl: 1
hooks:
  - {on: BeforeModelCallEvent, nth: 1, raise: SystemExit}
model: [Hello.]
steps: [prompt: First, prompt: Second]
expect:
  - ForceStop: {outcome: failed, reason: hook_error, cause: SystemExit}
  - ModelCalled: {run: r2}
  - Finished: answered
