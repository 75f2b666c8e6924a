# 02:30 comes twice in Oslo on 27 October 2030. It runs once, also if sent again in between.
loopl: 1
model: {say: Done., times: 2}
steps:
  - set_clock: 2030-10-27T00:00:00Z
  - schedule: {text: Back up., schedule_id: backup, cron: 30 2 * * *, timezone: Europe/Oslo}
  - unschedule: {schedule_id: backup, at: 4000}
  - schedule: {text: Back up., schedule_id: backup, cron: 30 2 * * *, timezone: Europe/Oslo}
  - shutdown: {at: 172800}
expect:
  - Schedules: [{backup: "2030-10-27T00:30:00Z"}]
  - Finished: {outcome: answered, text: Done., run: "backup@2030-10-27T00:30:00Z", at: 1800}
  - Schedules: {schedules: [{backup: "2030-10-28T01:30:00Z"}], at: 4000}
  - Schedules: [{backup: "2030-10-28T01:30:00Z"}]
  - Finished: {outcome: answered, text: Done., run: "backup@2030-10-28T01:30:00Z", at: 91800}
