# Each alert has an entry under "Runbook" in docs/monitoring.md.
# Every API replica reports the same figures, so those are joined with max. Workers' own counters are summed.
groups:
  - name: fanout
    rules:
      # With items running, an hour is allowed: twice the default timeout. A cap of 0 is an operator's choice.
      - alert: FanoutWorkStalled
        expr: |
          (
            max by (namespace, queue) (fanout_queue_stalled_seconds) > 3600
            or
            max by (namespace, queue) (fanout_queue_stalled_seconds) > 900
              and max by (namespace, queue) (fanout_queue_running) == 0
          )
          and max by (namespace, queue) (fanout_queue_cap) > 0
          and max by (namespace, queue) (fanout_queue_workers) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Work on the queue {{ $labels.queue }} is due, and its workers claim none of it.
          runbook: docs/monitoring.md#fanoutworkstalled

      - alert: FanoutWorkerStalled
        expr: max by (namespace, cause) (max_over_time(fanout_workers_stalled[1m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: 'A worker is alive and cannot do its work: {{ $labels.cause }}.'
          runbook: docs/monitoring.md#fanoutworkerstalled

      # Five minutes let an autoscaler start a pod from zero.
      - alert: FanoutNoWorkers
        expr: |
          max by (namespace, queue) (fanout_queue_demand) > 0
          and max by (namespace, queue) (fanout_queue_workers) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The queue {{ $labels.queue }} has work and no worker.
          runbook: docs/monitoring.md#fanoutnoworkers

      # The floor of five keeps one bad document in a small task from waking anyone.
      - alert: FanoutHighFailureRate
        expr: |
          sum by (namespace, queue, job_name) (increase(fanout_outcomes_total{outcome="failed"}[15m]))
            / sum by (namespace, queue, job_name) (increase(fanout_outcomes_total[15m])) > 0.1
          and sum by (namespace, queue, job_name) (increase(fanout_outcomes_total{outcome="failed"}[15m])) >= 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $value | humanizePercentage }} of the items of {{ $labels.job_name }} are failing.'
          runbook: docs/monitoring.md#fanouthighfailurerate

      # Fanout rides out a short hold by itself, and one that nothing waits on costs nothing.
      - alert: FanoutLimitHeld
        expr: |
          max by (namespace, limit, reason) (fanout_limit_held) > 0
          and on (namespace, limit) max by (namespace, limit) (max_over_time(fanout_limit_waiting[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: 'The limit {{ $labels.limit }} is held, and calls are waiting: {{ $labels.reason }}.'
          runbook: docs/monitoring.md#fanoutlimitheld

      # Only a budget stops spending. This is for the task that was given none.
      - alert: FanoutSpendingHigh
        expr: |
          sum by (namespace) (max by (namespace, job_name) (increase(fanout_spent_total{name="usd"}[1h]))) > 100
        labels:
          severity: warning
        annotations:
          summary: Tasks have spent {{ $value | printf "%.0f" }} dollars in the last hour.
          runbook: docs/monitoring.md#fanoutspendinghigh

      # Providers end a batch within 24 hours, so after 26 its answers are most likely waiting to be fetched.
      - alert: FanoutBatchOverdue
        expr: max by (namespace, provider) (fanout_economy_oldest_seconds) > 26 * 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A batch has been out at {{ $labels.provider }} for more than 26 hours.
          runbook: docs/monitoring.md#fanoutbatchoverdue

      # One item that kills its process does so four times before it fails, and needs nobody's help.
      - alert: FanoutProcessesDying
        expr: sum by (namespace) (increase(fanout_process_deaths_total[15m])) > 5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Worker processes keep crashing or hanging.
          runbook: docs/monitoring.md#fanoutprocessesdying

      # A container that runs out of memory takes its own counters with it, so the database counts these.
      - alert: FanoutWorkersLost
        expr: max by (namespace) (increase(fanout_reclaimed_workers_total[15m])) > 2.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Whole workers keep vanishing without a drain.
          runbook: docs/monitoring.md#fanoutworkerslost

      # Three runs missed. One that never ran reports 0, so `for` is the time that a new install gets.
      - alert: FanoutSweeperSilent
        expr: time() - max by (namespace) (fanout_sweeper_last_run_timestamp_seconds) > 1200
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The sweeper has stopped running, or has never run.
          runbook: docs/monitoring.md#fanoutsweepersilent

      - alert: FanoutDatabaseAway
        expr: max by (namespace) (fanout_database_up) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: No API replica gets an answer from the database.
          runbook: docs/monitoring.md#fanoutdatabaseaway

      # Most alerts above read the API's metrics, and would fall silent with it.
      - alert: FanoutMetricsMissing
        expr: |
          count by (namespace) (last_over_time(fanout_database_up[1h]) or fanout_settle_seconds_count)
          unless count by (namespace) (fanout_database_up)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: No API replica is being scraped, so most of Fanout's alerts cannot fire.
          runbook: docs/monitoring.md#fanoutmetricsmissing
