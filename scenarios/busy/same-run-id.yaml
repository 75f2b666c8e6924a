# A run id is run once. Sent again, it attaches to the run or gets its result, also after a restart.
loopl: 1
model:
  - {say: Paid., takes: 5}
steps:
  - prompt: {text: Pay., run_id: invoice-7}
  - prompt: {text: Pay., run_id: invoice-7, at: 1}
  - restart: {at: 10}
  - prompt: {text: Pay., run_id: invoice-7}
expect:
  - ModelCalled
  - Finished: {run: invoice-7, text: Paid., at: 5}
  - Finished: {run: invoice-7, text: Paid., at: 5}
  - Finished: {run: invoice-7, text: Paid., at: 10}
