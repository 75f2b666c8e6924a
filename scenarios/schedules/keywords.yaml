# A schedule keeps a prompt's keywords over a restart: here a model, an image and an output.
loopl: 1
models: {seeing: {context_length: 100000}}
model: {say: '{"rooms": 3}', times: 2}
steps:
  - schedule: {text: Count., every: 60, model: seeing, images: 64x48, output: {type: object}}
  - restart
  - resume
  - shutdown: {at: 150}
expect:
  - ModelCalled: {model: seeing, messages: [{user: Count., images: [64x48]}]}
  - Finished: {output: {rooms: 3}}
  - ModelCalled: {messages: [..., ..., {user: Count., images: [64x48]}]}
  - Finished: {output: {rooms: 3}}
