# Each child is replaced when it dies. Work in flight is neither lost nor done twice.
loopl: 1
tools:
  pay: {returns: paid, takes: 10}
hooks:
  - {on: AfterToolCallEvent, takes: 10}
model:
  - {call: pay, takes: 10}
  - Done.
steps:
  - prompt: Pay.
  - kill: {child: ModelActor, at: 5}
  - kill: {child: ToolPool, at: 15}
  - kill: {child: HookBus, at: 25}
  - kill: StoreActor
  - get_status: {at: 40}
expect:
  - ModelCalled
  - ToolRan: pay
  - HookRan: AfterToolCallEvent
  - ModelCalled
  - Finished: {outcome: answered, at: 30}
  - Status: {restarts: {ModelActor: 1, ToolPool: 1, HookBus: 1, StoreActor: 1}}
