groups:
  - name: shmd
    rules:
      - alert: ShmdDown
        expr: up{job="shmd"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: shmd on {{ $labels.instance }} does not answer.
          action: >-
            Jobs keep the tensors that they hold, but cannot get new ones. Read `systemctl status
            shmd` and `journalctl -u shmd`, fix the cause and restart. Do not stop the unit: that
            forgets every name.

      - alert: ShmdPoolNearlyFull
        expr: shmd_pool_used_bytes / (shmd_pool_capacity_bytes > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            Pool {{ $labels.pool }} on {{ $labels.instance }} is {{ $value | humanizePercentage }}
            full.
          action: >-
            Run `shmd top` as root to see who uses it. Have them free memory, or set a quota or a
            larger capacity in /etc/shmd/shmd.toml and run `systemctl reload shmd`.

      - alert: ShmdUserNearQuota
        expr: shmd_user_used_bytes / (shmd_user_quota_bytes > 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            User {{ $labels.user }} uses {{ $value | humanizePercentage }} of their quota in pool
            {{ $labels.pool }} on {{ $labels.instance }}.
          action: >-
            `shmd ls` shows the user what to free. Or give them a larger quota under [users] in
            /etc/shmd/shmd.toml and run `systemctl reload shmd`.

      - alert: ShmdRefusingRequests
        expr: increase(shmd_acquires_total{result=~"out_of_memory|refused"}[10m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: shmd on {{ $labels.instance }} is refusing requests ({{ $labels.result }}).
          action: >-
            For out_of_memory, `journalctl -u shmd -p warning` names the request and the pool or
            quota that was full; free memory or raise it. For refused, a request was malformed or
            past a limit; the job's error says which, and so does the log at level debug.

      # A new keeper counts its servers from zero, so the server's start time is what to watch.
      - alert: ShmdRestartLoop
        expr: >-
          changes(process_start_time_seconds{job="shmd"}[15m]) > 3
          or increase(shmd_server_restarts_total[15m]) > 5
        labels:
          severity: warning
        annotations:
          summary: shmd on {{ $labels.instance }} keeps restarting.
          action: >-
            Nothing is lost, but calls stall at each restart. `journalctl -u shmd -p warning` gives
            the cause. After an upgrade, install the earlier release and restart.

      - alert: ShmdMemoryKeptLong
        expr: >-
          shmd_longest_kept_seconds > 86400
          and shmd_pool_kept_bytes / (shmd_pool_capacity_bytes > 0) > 0.1
        for: 30m
        labels:
          severity: info
        annotations:
          summary: >-
            Over a tenth of pool {{ $labels.pool }} on {{ $labels.instance }} has no holder, some
            of it for {{ $value | humanizeDuration }}.
          action: >-
            Run `shmd ls` as root and look for "kept". Ask the owners, and free what they have
            forgotten with `shmd rm`. A pool's max_keep prevents it.
