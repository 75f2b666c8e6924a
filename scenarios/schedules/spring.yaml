# 02:30 does not exist in Oslo on 31 March 2030, so that tick comes at 03:00.
loopl: 1
model: {say: Done., times: 3}
steps:
  - set_clock: 2030-03-30T00:00:00Z
  - schedule: {text: Back up., schedule_id: backup, cron: 30 2 * * *, timezone: Europe/Oslo}
  - shutdown: {at: 259200}
expect:
  - Schedules: [{backup: "2030-03-30T01:30:00Z"}]
  - Finished: {outcome: answered, text: Done., run: "backup@2030-03-30T01:30:00Z", at: 5400}
  - Finished: {outcome: answered, text: Done., run: "backup@2030-03-31T01:00:00Z", at: 90000}
  - Finished: {outcome: answered, text: Done., run: "backup@2030-04-01T00:30:00Z", at: 174600}
