# What would refuse every tick refuses the schedule.
loopl: 1
config: {limits: {max_prompt_chars: 10}}
steps:
  - schedule: {text: Check., every: 60, tools: [missing]}
  - schedule: {text: Check all the disks., every: 60}
  - get_schedules
expect:
  - Refused: {command: Schedule, error: "The prompt was refused: it names ['missing'], but the tools are []."}
  - Refused: {command: Schedule, error: "The prompt was refused: it has 20 characters, and max_prompt_chars is 10; shorten it or raise that limit."}
  - Schedules: []
