# Prometheus alert rules for Ferrule. They expect its scrape job to be named "ferrule".
# A bdev with a ~ in its name lies under a disk or a pool, which reports the same trouble.
groups:
  - name: ferrule
    rules:
      - alert: FerruleDown
        expr: up{job="ferrule"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The server does not answer, so its guests may be waiting. See `journalctl -u ferrule`."

      - alert: FerruleStorageTrouble
        expr: ferrule_bdev_trouble{bdev!~".*~.*"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The storage of {{ $labels.bdev }} is in the state {{ $labels.state }}. `ferrulectl doctor` gives the remedy."

      - alert: FerruleGuestWaitsForImage
        expr: ferrule_controller_guest_waits == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The guest of {{ $labels.controller }} is kept from an image that has changed. `ferrulectl doctor` gives the remedy."

      - alert: FerruleNoPath
        expr: rate(ferrule_bdev_wait_seconds_total{cause="path", bdev!~".*~.*"}[1m]) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Requests of {{ $labels.bdev }} wait for a path to its storage. Check the target and the network."

      - alert: FerruleRequestsStuck
        expr: |
          rate(ferrule_bdev_wait_seconds_total{cause="device", bdev!~".*~.*"}[1m]) > 0.9
          and ignoring (cause) sum without (op) (rate(ferrule_bdev_operations_total[1m])) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The storage of {{ $labels.bdev }} has requests, and answers none. See `ferrulectl show`."

      - alert: FerruleRequestsFail
        expr: sum without (op) (increase(ferrule_bdev_errors_total{bdev!~".*~.*"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Requests of {{ $labels.bdev }} have failed. `ferrulectl show` lists the last ones."

      - alert: FerrulePoolDown
        expr: ferrule_pool_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.pool }} is not open, or has failed. See `ferrulectl pool list`."

      - alert: FerruleNotRestored
        expr: ferrule_state_unrestored_calls > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A part of the saved configuration is not in effect. `ferrulectl doctor` says which."

      - alert: FerruleStateNotSaved
        expr: ferrule_state_save_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The state file cannot be written, so changes are refused. Make room on its file system."

      - alert: FerrulePathDown
        expr: ferrule_nvme_path_state{state="enabled"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The path of {{ $labels.controller }} to {{ $labels.traddr }} is down. `ferrulectl top` gives its last error."

      - alert: FerrulePoolLow
        expr: ferrule_pool_free_bytes < ferrule_pool_size_bytes / 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Under a tenth of pool {{ $labels.pool }} is free. Grow it, or delete volumes or snapshots."

      - alert: FerruleSpaceRunsOut
        expr: |
          predict_linear(ferrule_bdev_free_bytes[1h], 6 * 3600) < 0
          and ferrule_bdev_unallocated_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this rate, {{ $labels.bdev }} has no space to grow into within six hours, and its writes will wait."

      - alert: FerruleReactorBusy
        expr: rate(ferrule_reactor_ticks_total{state="busy"}[5m]) / 1e9 > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The reactor on core {{ $labels.core }} has no time to spare. Give the server more cores with -m."

      - alert: FerruleThrottled
        expr: |
          rate(ferrule_bdev_wait_seconds_total{cause="limit", bdev!~".*~.*"}[5m]) > 0.5
          and ignoring (cause) rate(ferrule_bdev_wait_seconds_total{cause="limit"}[5m])
            > ignoring (cause) rate(ferrule_bdev_wait_seconds_total{cause="device"}[5m])
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Requests of {{ $labels.bdev }} have long been waiting for a limit. `ferrulectl show` names it."
