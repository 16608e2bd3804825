# Prometheus alert rules for the metrics of `weir status --format prometheus`. List this file under rule_files.
groups:
  - name: weir
    rules:
      - alert: WeirDiskDown
        expr: weir_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: The disk {{ $labels.disk }} is not serving.
          description: Run "weir status {{ $labels.disk }}" for the cause.

      - alert: WeirStoreFailing
        expr: weir_store_failing_seconds > 10
        labels:
          severity: critical
        annotations:
          summary: A store of the disk {{ $labels.disk }} is failing.
          description: Its unwritten data is only in memory. Mend {{ $labels.store }}, and leave the server running.

      - alert: WeirTierOutOfUse
        expr: weir_tier_up == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The disk {{ $labels.disk }} is doing without its {{ $labels.role }}.
          description: No data is at risk, but the disk is slower until {{ $labels.store }} works again.

      # A memory disk or an overlay has no durability, and is never behind.
      - alert: WeirTooFarBehind
        expr: |
          weir_behind_seconds > 2 * weir_delay_seconds + 60
            and ignoring (state, durability) weir_disk_info{durability!=""}
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The disk {{ $labels.disk }} is far behind with its writing.
          description: A power cut would lose much more than its delay. Check the store's speed and --max-rate.

      - alert: WeirNearlyFull
        expr: weir_fill_ratio > 0.9
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The disk {{ $labels.disk }} is running out of RAM.
          description: Writes fail once it is full. Trim some data, or run "weir set {{ $labels.disk }} --memory SIZE".
