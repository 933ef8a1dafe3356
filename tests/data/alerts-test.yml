# For `promtool test rules`. Each alert has a series that sets it off, and one that nearly does.
rule_files: [../../configs/monitoring/alerts.yml]
evaluation_interval: 30s
tests:
  - interval: 30s
    input_series:
      - {series: 'up{job="ferrule", instance="dead"}', values: 0x80}
      - {series: 'up{job="ferrule", instance="restarted"}', values: 1x78 0 0}
      - {series: 'up{job="node", instance="other"}', values: 0x80}
      - {series: 'ferrule_bdev_trouble{bdev="full", state="full"}', values: 1x80}
      - {series: 'ferrule_bdev_trouble{bdev="full~base", state="full"}', values: 1x80}
      - {series: 'ferrule_bdev_trouble{bdev="full", state="stalled"}', values: 0x80}
      - {series: 'ferrule_controller_guest_waits{controller="kept"}', values: 1x80}
      - {series: 'ferrule_controller_guest_waits{controller="served"}', values: 0x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="cut", cause="path"}', values: 0+30x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="failed-over", cause="path"}', values: 0x77 99x2}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="frozen", cause="device"}', values: 0+30x80}
      - {series: 'ferrule_bdev_operations_total{bdev="frozen", op="read"}', values: 7x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="slow", cause="device"}', values: 0+900x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="slow", cause="limit"}', values: 0+60x80}
      - {series: 'ferrule_bdev_operations_total{bdev="slow", op="read"}', values: 0+5x80}
      - {series: 'ferrule_bdev_operations_total{bdev="slow", op="write"}', values: 0x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="limited", cause="limit"}', values: 0+900x80}
      - {series: 'ferrule_bdev_wait_seconds_total{bdev="limited", cause="device"}', values: 0+1x80}
      - {series: 'ferrule_bdev_errors_total{bdev="failing", op="write"}', values: 0x78 1 1}
      - {series: 'ferrule_bdev_errors_total{bdev="mended", op="write"}', values: 0 9x79}
      - {series: 'ferrule_pool_up{pool="closed"}', values: 0x80}
      - {series: 'ferrule_pool_up{pool="low"}', values: 1x80}
      - {series: 'ferrule_pool_size_bytes{pool="low"}', values: 100x80}
      - {series: 'ferrule_pool_free_bytes{pool="low"}', values: 9x80}
      - {series: 'ferrule_pool_size_bytes{pool="roomy"}', values: 100x80}
      - {series: 'ferrule_pool_free_bytes{pool="roomy"}', values: 11x80}
      - {series: 'ferrule_state_unrestored_calls{instance="lacking"}', values: 2x80}
      - {series: 'ferrule_state_unrestored_calls{instance="starting"}', values: 0x76 2x3}
      - {series: 'ferrule_state_save_failing{instance="full"}', values: 1x80}
      - {series: 'ferrule_state_save_failing{instance="sound"}', values: 0x80}
      - {series: 'ferrule_nvme_path_state{traddr="down", state="enabled"}', values: 0x80}
      - {series: 'ferrule_nvme_path_state{traddr="up", state="enabled"}', values: 1x80}
      - {series: 'ferrule_nvme_path_state{traddr="up", state="failed"}', values: 0x80}
      - {series: 'ferrule_bdev_free_bytes{bdev="growing"}', values: 500-1x80}
      - {series: 'ferrule_bdev_unallocated_bytes{bdev="growing"}', values: 900-1x80}
      - {series: 'ferrule_bdev_free_bytes{bdev="allocated"}', values: 500-1x80}
      - {series: 'ferrule_bdev_unallocated_bytes{bdev="allocated"}', values: 0x80}
      - {series: 'ferrule_bdev_free_bytes{bdev="creeping"}', values: 5000-1x80}
      - {series: 'ferrule_bdev_unallocated_bytes{bdev="creeping"}', values: 9000-1x80}
      - {series: 'ferrule_reactor_ticks_total{core="2", state="busy"}', values: 0+29000000000x80}
      - {series: 'ferrule_reactor_ticks_total{core="3", state="polling"}', values: 0+29000000000x80}
    promql_expr_test:
      - expr: count by (alertname, instance, bdev, controller, pool, traddr, core) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="FerruleDown", instance="dead"}', value: 1}
          - {labels: '{alertname="FerruleStorageTrouble", bdev="full"}', value: 1}
          - {labels: '{alertname="FerruleGuestWaitsForImage", controller="kept"}', value: 1}
          - {labels: '{alertname="FerruleNoPath", bdev="cut"}', value: 1}
          - {labels: '{alertname="FerruleRequestsStuck", bdev="frozen"}', value: 1}
          - {labels: '{alertname="FerruleRequestsFail", bdev="failing"}', value: 1}
          - {labels: '{alertname="FerrulePoolDown", pool="closed"}', value: 1}
          - {labels: '{alertname="FerruleNotRestored", instance="lacking"}', value: 1}
          - {labels: '{alertname="FerruleStateNotSaved", instance="full"}', value: 1}
          - {labels: '{alertname="FerrulePathDown", traddr="down"}', value: 1}
          - {labels: '{alertname="FerrulePoolLow", pool="low"}', value: 1}
          - {labels: '{alertname="FerruleSpaceRunsOut", bdev="growing"}', value: 1}
          - {labels: '{alertname="FerruleReactorBusy", core="2"}', value: 1}
          - {labels: '{alertname="FerruleThrottled", bdev="limited"}', value: 1}
    alert_rule_test:
      - alertname: FerruleStorageTrouble
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, bdev: full, state: full}
            exp_annotations:
              summary: "The storage of full is in the state full. `ferrulectl doctor` gives the remedy."
