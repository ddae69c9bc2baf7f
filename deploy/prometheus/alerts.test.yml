# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: down, but not for one missed scrape or another job
    interval: 1m
    input_series:
      - series: up{job="shmd", instance="a"}
        values: 1 1 0x10
      - series: up{job="shmd", instance="b"}
        values: 1 1 1 1 1 0 1x5
      - series: up{job="other", instance="c"}
        values: 0x10
    alert_rule_test:
      - {alertname: ShmdDown, eval_time: 3m, exp_alerts: []}
      - alertname: ShmdDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: shmd, instance: a}
            exp_annotations:
              summary: shmd on a does not answer.
              action: >-
                Jobs keep the tensors that they hold, but cannot get new ones. Read `systemctl
                status shmd` and `journalctl -u shmd`, fix the cause and restart. Do not stop the
                unit: that forgets every name.

  - name: nearly full, but not at 85% or with no capacity
    interval: 1m
    input_series:
      - series: shmd_pool_used_bytes{instance="a", pool="cpu"}
        values: 95x20
      - series: shmd_pool_capacity_bytes{instance="a", pool="cpu"}
        values: 100x20
      - series: shmd_pool_used_bytes{instance="b", pool="cpu"}
        values: 85x20
      - series: shmd_pool_capacity_bytes{instance="b", pool="cpu"}
        values: 100x20
      - series: shmd_pool_used_bytes{instance="c", pool="cpu"}
        values: 5x20
      - series: shmd_pool_capacity_bytes{instance="c", pool="cpu"}
        values: 0x20
    alert_rule_test:
      - {alertname: ShmdPoolNearlyFull, eval_time: 9m, exp_alerts: []}
      - alertname: ShmdPoolNearlyFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: cpu}
            exp_annotations:
              summary: Pool cpu on a is 95% full.
              action: >-
                Run `shmd top` as root to see who uses it. Have them free memory, or set a quota or
                a larger capacity in /etc/shmd/shmd.toml and run `systemctl reload shmd`.

  - name: near a quota, but not at 85%, for a moment, with no quota or with a quota of nothing
    interval: 1m
    input_series:
      - {series: 'shmd_user_used_bytes{instance="a", pool="cpu", user="1001"}', values: 95x20}
      - {series: 'shmd_user_quota_bytes{instance="a", pool="cpu", user="1001"}', values: 100x20}
      - {series: 'shmd_user_used_bytes{instance="a", pool="cpu", user="1002"}', values: 850x20}
      - {series: 'shmd_user_quota_bytes{instance="a", pool="cpu", user="1002"}', values: 1000x20}
      - {series: 'shmd_user_used_bytes{instance="a", pool="cpu", user="1003"}', values: 0x5 99x15}
      - {series: 'shmd_user_quota_bytes{instance="a", pool="cpu", user="1003"}', values: 100x20}
      - {series: 'shmd_user_used_bytes{instance="b", pool="cpu", user="1001"}', values: 95x20}
      - {series: 'shmd_user_used_bytes{instance="b", pool="cpu", user="1002"}', values: 5x20}
      - {series: 'shmd_user_quota_bytes{instance="b", pool="cpu", user="1002"}', values: 0x20}
    alert_rule_test:
      - {alertname: ShmdUserNearQuota, eval_time: 9m, exp_alerts: []}
      - alertname: ShmdUserNearQuota
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pool: cpu, user: "1001"}
            exp_annotations:
              summary: User 1001 uses 95% of their quota in pool cpu on a.
              action: >-
                `shmd ls` shows the user what to free. Or give them a larger quota under [users] in
                /etc/shmd/shmd.toml and run `systemctl reload shmd`.

  - name: one refusal, which passes; a missing name is none
    interval: 1m
    input_series:
      - series: shmd_acquires_total{instance="a", result="out_of_memory"}
        values: 0 0 1x30
      - series: shmd_acquires_total{instance="a", result="not_found"}
        values: 0+5x30
    alert_rule_test:
      - {alertname: ShmdRefusingRequests, eval_time: 20m, exp_alerts: []}
      - alertname: ShmdRefusingRequests
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, result: out_of_memory}
            exp_annotations:
              summary: shmd on a is refusing requests (out_of_memory).
              action: >-
                For out_of_memory, `journalctl -u shmd -p warning` names the request and the pool or
                quota that was full; free memory or raise it. For refused, a request was malformed
                or past a limit; the job's error says which, and so does the log at level debug.

  - name: servers or keepers in a loop, but not one reload
    interval: 1m
    input_series:
      - series: shmd_server_restarts_total{job="shmd", instance="a"}
        values: 0x4 0+10x10
      - series: process_start_time_seconds{job="shmd", instance="b"}
        values: 1x4 1+60x10
      - series: shmd_server_restarts_total{job="shmd", instance="c"}
        values: 0x4 1x10
      - series: process_start_time_seconds{job="shmd", instance="c"}
        values: 1x4 300x10
    alert_rule_test:
      - {alertname: ShmdRestartLoop, eval_time: 4m, exp_alerts: []}
      - alertname: ShmdRestartLoop
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: shmd, instance: a}
            exp_annotations:
              summary: shmd on a keeps restarting.
              action: &action >-
                Nothing is lost, but calls stall at each restart. `journalctl -u shmd -p warning`
                gives the cause. After an upgrade, install the earlier release and restart.
          - exp_labels: {severity: warning, job: shmd, instance: b}
            exp_annotations:
              summary: shmd on b keeps restarting.
              action: *action

  - name: much kept long, but not little kept long or much kept briefly
    interval: 1m
    input_series:
      - series: shmd_longest_kept_seconds{instance="a", pool="cpu"}
        values: 172800x40
      - series: shmd_pool_kept_bytes{instance="a", pool="cpu"}
        values: 50x40
      - series: shmd_pool_capacity_bytes{instance="a", pool="cpu"}
        values: 100x40
      - series: shmd_longest_kept_seconds{instance="b", pool="cpu"}
        values: 172800x40
      - series: shmd_pool_kept_bytes{instance="b", pool="cpu"}
        values: 1x40
      - series: shmd_pool_capacity_bytes{instance="b", pool="cpu"}
        values: 100x40
      - series: shmd_longest_kept_seconds{instance="c", pool="cpu"}
        values: 600x40
      - series: shmd_pool_kept_bytes{instance="c", pool="cpu"}
        values: 50x40
      - series: shmd_pool_capacity_bytes{instance="c", pool="cpu"}
        values: 100x40
    alert_rule_test:
      - {alertname: ShmdMemoryKeptLong, eval_time: 29m, exp_alerts: []}
      - alertname: ShmdMemoryKeptLong
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: a, pool: cpu}
            exp_annotations:
              summary: Over a tenth of pool cpu on a has no holder, some of it for 2d 0h 0m 0s.
              action: >-
                Run `shmd ls` as root and look for "kept". Ask the owners, and free what they have
                forgotten with `shmd rm`. A pool's max_keep prevents it.
