# promtool test rules tests/deploy/alerts_test.yaml
rule_files:
  - ../../helm/fanout/rules/alerts.yaml
evaluation_interval: 1m

tests:
  - name: an idle queue stalls after 15 minutes, and a full one after an hour
    interval: 1m
    input_series:
      - {series: 'fanout_queue_stalled_seconds{namespace="a", queue="idle"}', values: '0+60x90'}
      - {series: 'fanout_queue_running{namespace="a", queue="idle"}', values: '0+0x90'}
      - {series: 'fanout_queue_cap{namespace="a", queue="idle"}', values: '10+0x90'}
      - {series: 'fanout_queue_workers{namespace="a", queue="idle"}', values: '1+0x90'}
      - {series: 'fanout_queue_stalled_seconds{namespace="a", queue="full"}', values: '0+60x90'}
      - {series: 'fanout_queue_running{namespace="a", queue="full"}', values: '10+0x90'}
      - {series: 'fanout_queue_cap{namespace="a", queue="full"}', values: '10+0x90'}
      - {series: 'fanout_queue_workers{namespace="a", queue="full"}', values: '1+0x90'}
    alert_rule_test:
      - {eval_time: 20m, alertname: FanoutWorkStalled, exp_alerts: []}
      - eval_time: 22m
        alertname: FanoutWorkStalled
        exp_alerts:
          - exp_labels: {namespace: a, queue: idle, severity: warning}
            exp_annotations:
              summary: Work on the queue idle is due, and its workers claim none of it.
              runbook: docs/monitoring.md#fanoutworkstalled
      - eval_time: 64m
        alertname: FanoutWorkStalled
        exp_alerts:
          - exp_labels: {namespace: a, queue: idle, severity: warning}
            exp_annotations:
              summary: Work on the queue idle is due, and its workers claim none of it.
              runbook: docs/monitoring.md#fanoutworkstalled
      - eval_time: 67m
        alertname: FanoutWorkStalled
        exp_alerts:
          - exp_labels: {namespace: a, queue: idle, severity: warning}
            exp_annotations:
              summary: Work on the queue idle is due, and its workers claim none of it.
              runbook: docs/monitoring.md#fanoutworkstalled
          - exp_labels: {namespace: a, queue: full, severity: warning}
            exp_annotations:
              summary: Work on the queue full is due, and its workers claim none of it.
              runbook: docs/monitoring.md#fanoutworkstalled

  - name: a worker that stays stalled is named with its cause, and one that recovers is not
    interval: 1m
    input_series:
      - {series: 'fanout_workers_stalled{namespace="a", cause="disk_full"}', values: '0 1+0x10'}
      - {series: 'fanout_workers_stalled{namespace="a", cause="lost_thread"}', values: '0 1 0+0x9'}
    alert_rule_test:
      - {eval_time: 3m, alertname: FanoutWorkerStalled, exp_alerts: []}
      - eval_time: 4m
        alertname: FanoutWorkerStalled
        exp_alerts:
          - exp_labels: {namespace: a, cause: disk_full, severity: critical}
            exp_annotations:
              summary: 'A worker is alive and cannot do its work: disk_full.'
              runbook: docs/monitoring.md#fanoutworkerstalled

  - name: a moving queue, a cap of 0 and a lack of workers are not stalls
    interval: 1m
    input_series:
      - {series: 'fanout_queue_stalled_seconds{namespace="a", queue="moving"}', values: '1+0x90'}
      - {series: 'fanout_queue_running{namespace="a", queue="moving"}', values: '10+0x90'}
      - {series: 'fanout_queue_cap{namespace="a", queue="moving"}', values: '10+0x90'}
      - {series: 'fanout_queue_workers{namespace="a", queue="moving"}', values: '1+0x90'}
      - {series: 'fanout_queue_stalled_seconds{namespace="a", queue="held"}', values: '0+60x90'}
      - {series: 'fanout_queue_running{namespace="a", queue="held"}', values: '0+0x90'}
      - {series: 'fanout_queue_cap{namespace="a", queue="held"}', values: '0+0x90'}
      - {series: 'fanout_queue_workers{namespace="a", queue="held"}', values: '1+0x90'}
      - {series: 'fanout_queue_stalled_seconds{namespace="a", queue="unserved"}', values: '0+60x90'}
      - {series: 'fanout_queue_running{namespace="a", queue="unserved"}', values: '0+0x90'}
      - {series: 'fanout_queue_cap{namespace="a", queue="unserved"}', values: '10+0x90'}
      - {series: 'fanout_queue_workers{namespace="a", queue="unserved"}', values: '0+0x90'}
    alert_rule_test:
      - {eval_time: 80m, alertname: FanoutWorkStalled, exp_alerts: []}

  - name: work with no worker alerts once for two replicas, and scaling from or to zero does not
    interval: 1m
    input_series:
      - {series: 'fanout_queue_demand{namespace="a", queue="unserved", instance="one"}', values: '3+0x20'}
      - {series: 'fanout_queue_workers{namespace="a", queue="unserved", instance="one"}', values: '0+0x20'}
      - {series: 'fanout_queue_demand{namespace="a", queue="unserved", instance="two"}', values: '3+0x20'}
      - {series: 'fanout_queue_workers{namespace="a", queue="unserved", instance="two"}', values: '0+0x20'}
      - {series: 'fanout_queue_demand{namespace="a", queue="asleep"}', values: '0+0x20'}
      - {series: 'fanout_queue_workers{namespace="a", queue="asleep"}', values: '0+0x20'}
      - {series: 'fanout_queue_demand{namespace="a", queue="waking"}', values: '3+0x20'}
      - {series: 'fanout_queue_workers{namespace="a", queue="waking"}', values: '0+0x3 1+0x16'}
      - {series: 'fanout_queue_workers{namespace="b", queue="unserved"}', values: '4+0x20'}
    alert_rule_test:
      - {eval_time: 4m, alertname: FanoutNoWorkers, exp_alerts: []}
      - eval_time: 6m
        alertname: FanoutNoWorkers
        exp_alerts:
          - exp_labels: {namespace: a, queue: unserved, severity: critical}
            exp_annotations:
              summary: The queue unserved has work and no worker.
              runbook: docs/monitoring.md#fanoutnoworkers

  - name: a fifth failing alerts, and a twentieth, one bad item or an idle job does not
    interval: 1m
    input_series:
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="bad", outcome="failed", instance="one"}', values: '0+4x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="bad", outcome="succeeded", instance="one"}', values: '0+6x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="bad", outcome="failed", instance="two"}', values: '0+0x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="bad", outcome="succeeded", instance="two"}', values: '0+10x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="fair", outcome="failed"}', values: '0+5x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="fair", outcome="succeeded"}', values: '0+95x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="small", outcome="failed"}', values: '0+0x10 1+0x20'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="small", outcome="succeeded"}', values: '0+0x10 2+0x20'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="idle", outcome="failed"}', values: '50+0x30'}
      - {series: 'fanout_outcomes_total{namespace="a", queue="q", job_name="idle", outcome="succeeded"}', values: '0+0x30'}
    alert_rule_test:
      - {eval_time: 4m, alertname: FanoutHighFailureRate, exp_alerts: []}
      - eval_time: 20m
        alertname: FanoutHighFailureRate
        exp_alerts:
          - exp_labels: {namespace: a, queue: q, job_name: bad, severity: warning}
            exp_annotations:
              summary: 20% of the items of bad are failing.
              runbook: docs/monitoring.md#fanouthighfailurerate

  - name: deaths add up across workers, and one poisonous item is not enough
    interval: 1m
    input_series:
      - {series: 'fanout_process_deaths_total{namespace="a", instance="one", cause="crashed"}', values: '0+0.25x40'}
      - {series: 'fanout_process_deaths_total{namespace="a", instance="two", cause="hung"}', values: '0+0.25x40'}
      - {series: 'fanout_process_deaths_total{namespace="b", cause="crashed"}', values: '0+0x20 4+0x20'}
    alert_rule_test:
      - {eval_time: 10m, alertname: FanoutProcessesDying, exp_alerts: []}
      - eval_time: 30m
        alertname: FanoutProcessesDying
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: Worker processes keep crashing or hanging.
              runbook: docs/monitoring.md#fanoutprocessesdying

  - name: three lost workers alert, and two seen by two replicas do not
    interval: 1m
    input_series:
      - {series: 'fanout_reclaimed_workers_total{namespace="a"}', values: '7+0x20 8 9 10+0x20'}
      - {series: 'fanout_reclaimed_workers_total{namespace="b", instance="one"}', values: '7+0x20 8 9+0x20'}
      - {series: 'fanout_reclaimed_workers_total{namespace="b", instance="two"}', values: '7+0x20 8 9+0x20'}
    alert_rule_test:
      - {eval_time: 20m, alertname: FanoutWorkersLost, exp_alerts: []}
      - eval_time: 30m
        alertname: FanoutWorkersLost
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: Whole workers keep vanishing without a drain.
              runbook: docs/monitoring.md#fanoutworkerslost
      - {eval_time: 42m, alertname: FanoutWorkersLost, exp_alerts: []}

  - name: a sweeper that stops alerts, and one that runs does not
    interval: 1m
    input_series:
      - {series: 'fanout_sweeper_last_run_timestamp_seconds{namespace="a"}', values: '0+0x9 600+0x50'}
      - {series: 'fanout_sweeper_last_run_timestamp_seconds{namespace="b"}', values: '0+0x9 600+0x9 1200+0x9 1800+0x9 2400+0x9 3000+0x10'}
    alert_rule_test:
      - {eval_time: 44m, alertname: FanoutSweeperSilent, exp_alerts: []}
      - eval_time: 47m
        alertname: FanoutSweeperSilent
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: The sweeper has stopped running, or has never run.
              runbook: docs/monitoring.md#fanoutsweepersilent

  - name: a sweeper that never ran alerts once a new install has had 15 minutes
    interval: 1m
    input_series:
      - {series: 'fanout_sweeper_last_run_timestamp_seconds{namespace="a"}', values: '_x60 0+0x30'}
    alert_rule_test:
      - {eval_time: 74m, alertname: FanoutSweeperSilent, exp_alerts: []}
      - eval_time: 76m
        alertname: FanoutSweeperSilent
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: The sweeper has stopped running, or has never run.
              runbook: docs/monitoring.md#fanoutsweepersilent

  - name: an outage alerts, and a restart or one replica's trouble does not
    interval: 1m
    input_series:
      - {series: 'fanout_database_up{namespace="a", instance="one"}', values: '1+0x4 0+0x10'}
      - {series: 'fanout_database_up{namespace="a", instance="two"}', values: '1+0x4 0+0x10'}
      - {series: 'fanout_database_up{namespace="b"}', values: '1+0x4 0 1+0x9'}
      - {series: 'fanout_database_up{namespace="c", instance="one"}', values: '0+0x15'}
      - {series: 'fanout_database_up{namespace="c", instance="two"}', values: '1+0x15'}
    alert_rule_test:
      - {eval_time: 6m, alertname: FanoutDatabaseAway, exp_alerts: []}
      - eval_time: 8m
        alertname: FanoutDatabaseAway
        exp_alerts:
          - exp_labels: {namespace: a, severity: critical}
            exp_annotations:
              summary: No API replica gets an answer from the database.
              runbook: docs/monitoring.md#fanoutdatabaseaway

  - name: an API that vanishes or was never scraped alerts, and a replaced pod does not
    interval: 1m
    input_series:
      - {series: 'fanout_database_up{namespace="a"}', values: '1+0x9 stale'}
      - {series: 'fanout_database_up{namespace="b", instance="old"}', values: '1+0x9 stale'}
      - {series: 'fanout_database_up{namespace="b", instance="new"}', values: '_x12 1+0x30'}
      - {series: 'fanout_settle_seconds_count{namespace="c"}', values: '_x10 0+0x30'}
    alert_rule_test:
      - {eval_time: 19m, alertname: FanoutMetricsMissing, exp_alerts: []}
      - eval_time: 25m
        alertname: FanoutMetricsMissing
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: No API replica is being scraped, so most of Fanout's alerts cannot fire.
              runbook: docs/monitoring.md#fanoutmetricsmissing
          - exp_labels: {namespace: c, severity: warning}
            exp_annotations:
              summary: No API replica is being scraped, so most of Fanout's alerts cannot fire.
              runbook: docs/monitoring.md#fanoutmetricsmissing

  - name: a limit is held for 10 minutes while calls wait, and not briefly or with no waiters
    interval: 1m
    input_series:
      - {series: 'fanout_limit_held{namespace="a", limit="llm", reason="outage", instance="1"}', values: '1+0x20 0+0x10'}
      - {series: 'fanout_limit_held{namespace="a", limit="llm", reason="outage", instance="2"}', values: '1+0x20 0+0x10'}
      - {series: 'fanout_limit_held{namespace="a", limit="llm", reason="throttled"}', values: '0+0x30'}
      - {series: 'fanout_limit_waiting{namespace="a", limit="llm"}', values: '8+0x5 0 0 8+0x22'}
      - {series: 'fanout_limit_held{namespace="a", limit="brief", reason="throttled"}', values: '1+0x7 0 1+0x7 0+0x13'}
      - {series: 'fanout_limit_waiting{namespace="a", limit="brief"}', values: '8+0x30'}
      - {series: 'fanout_limit_held{namespace="a", limit="unused", reason="outage"}', values: '1+0x30'}
      - {series: 'fanout_limit_waiting{namespace="a", limit="unused"}', values: '0+0x30'}
    alert_rule_test:
      - {eval_time: 9m, alertname: FanoutLimitHeld, exp_alerts: []}
      - eval_time: 11m
        alertname: FanoutLimitHeld
        exp_alerts:
          - exp_labels: {namespace: a, limit: llm, reason: outage, severity: warning}
            exp_annotations:
              summary: 'The limit llm is held, and calls are waiting: outage.'
              runbook: docs/monitoring.md#fanoutlimitheld
      - {eval_time: 22m, alertname: FanoutLimitHeld, exp_alerts: []}

  - name: dollars add up over jobs, and not over API replicas or other names
    interval: 1m
    input_series:
      - {series: 'fanout_spent_total{namespace="a", job_name="x", name="usd"}', values: '500+1x70 570+0x60'}
      - {series: 'fanout_spent_total{namespace="a", job_name="y", name="usd"}', values: '500+1x70 570+0x60'}
      - {series: 'fanout_spent_total{namespace="b", job_name="x", name="usd", instance="1"}', values: '500+1x130'}
      - {series: 'fanout_spent_total{namespace="b", job_name="x", name="usd", instance="2"}', values: '500+1x130'}
      - {series: 'fanout_spent_total{namespace="b", job_name="x", name="tokens"}', values: '0+9000x130'}
    alert_rule_test:
      - {eval_time: 30m, alertname: FanoutSpendingHigh, exp_alerts: []}
      - eval_time: 65m
        alertname: FanoutSpendingHigh
        exp_alerts:
          - exp_labels: {namespace: a, severity: warning}
            exp_annotations:
              summary: Tasks have spent 120 dollars in the last hour.
              runbook: docs/monitoring.md#fanoutspendinghigh
      - {eval_time: 100m, alertname: FanoutSpendingHigh, exp_alerts: []}

  - name: a batch may take its day, and two hours more
    interval: 1m
    input_series:
      - {series: 'fanout_economy_oldest_seconds{namespace="a", provider="llm"}', values: '93000+60x30 stale'}
      - {series: 'fanout_economy_oldest_seconds{namespace="a", provider="slow"}', values: '86000+60x40'}
    alert_rule_test:
      - {eval_time: 10m, alertname: FanoutBatchOverdue, exp_alerts: []}
      - eval_time: 20m
        alertname: FanoutBatchOverdue
        exp_alerts:
          - exp_labels: {namespace: a, provider: llm, severity: warning}
            exp_annotations:
              summary: A batch has been out at llm for more than 26 hours.
              runbook: docs/monitoring.md#fanoutbatchoverdue
      - {eval_time: 35m, alertname: FanoutBatchOverdue, exp_alerts: []}
