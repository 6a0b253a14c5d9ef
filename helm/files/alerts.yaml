# Prometheus rules for ctrserve; docs/runbook.md says what to do about each alert.
# Alerts are per namespace, job and model. Triton's own series count only for ctrserve's models.
groups:
  - name: ctrserve
    rules:
      - alert: CtrserveHitRateDrop
        # A model with no cache has a hit rate of 0 throughout, so it never drops.
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_cache_hits_total[5m]))
            / sum by (namespace, job, model) (
                rate(ctrserve_cache_hits_total[5m]) + rate(ctrserve_cache_misses_total[5m]))
          < sum by (namespace, job, model) (rate(ctrserve_cache_hits_total[6h] offset 15m))
            / sum by (namespace, job, model) (
                rate(ctrserve_cache_hits_total[6h] offset 15m)
                + rate(ctrserve_cache_misses_total[6h] offset 15m))
            - 0.1
          and sum by (namespace, job, model) (rate(ctrserve_requests_total[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The cache hit rate of {{ $labels.model }} fell to {{ $value | humanizePercentage }}"
          description: "That is over 10 points below the last six hours. Scores are unaffected; latency may rise."

      - alert: CtrserveUnknownIdSurge
        expr: |
          sum by (namespace, job, model, table) (rate(ctrserve_unknown_ids_total[5m]))
            / sum by (namespace, job, model, table) (
                rate(ctrserve_unknown_ids_total[5m])
                + rate(ctrserve_cache_hits_total[5m]) + rate(ctrserve_cache_misses_total[5m]))
          > sum by (namespace, job, model, table) (rate(ctrserve_unknown_ids_total[6h] offset 15m))
            / sum by (namespace, job, model, table) (
                rate(ctrserve_unknown_ids_total[6h] offset 15m)
                + rate(ctrserve_cache_hits_total[6h] offset 15m)
                + rate(ctrserve_cache_misses_total[6h] offset 15m))
            + 0.1
          and on (namespace, job, model)
            sum by (namespace, job, model) (rate(ctrserve_requests_total[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the ids for table {{ $labels.table }} of {{ $labels.model }} are unknown"
          description: "That is over 10 points above the last six hours. These ids read the default vector, so scores are affected."

      - alert: CtrserveOutOfVocabularySurge
        expr: |
          sum by (namespace, job, model, input) (rate(ctrserve_oov_tokens_total[5m]))
            / sum by (namespace, job, model, input) (rate(ctrserve_tokens_total[5m]))
          > sum by (namespace, job, model, input) (rate(ctrserve_oov_tokens_total[6h] offset 15m))
            / sum by (namespace, job, model, input) (rate(ctrserve_tokens_total[6h] offset 15m))
            + 0.1
          and on (namespace, job, model)
            sum by (namespace, job, model) (rate(ctrserve_requests_total[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the strings for input {{ $labels.input }} of {{ $labels.model }} are out of vocabulary"
          description: "That is over 10 points above the last six hours. These strings all read the same row, so scores are affected."

      - alert: CtrserveSlowRequests
        expr: |
          sum by (namespace, job, model) (rate(nv_inference_request_duration_us[5m])) / 1e6
            / sum by (namespace, job, model) (rate(nv_inference_request_success[5m]) > 0)
          > 0.05
          and on (namespace, job, model) ctrserve_cache_bytes
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A request to {{ $labels.model }} takes {{ $value | humanizeDuration }} on average"
          description: "The time includes Triton's queue. If most of it is spent there, add replicas."

      - alert: CtrserveSlowBatches
        expr: |
          histogram_quantile(0.99,
            sum by (namespace, job, model, le) (rate(ctrserve_batch_seconds_bucket[5m])))
          > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "One batch in 100 of {{ $labels.model }} takes over {{ $value | humanizeDuration }}"
          description: "Time per stage shows whether the lookup or the dense part is slow."

      - alert: CtrserveErrors
        expr: |
          sum by (namespace, job, model) (rate(nv_inference_request_failure[5m]))
            / (sum by (namespace, job, model) (rate(nv_inference_request_failure[5m]))
               + sum by (namespace, job, model) (rate(nv_inference_request_success[5m])))
          > 0.01
          and on (namespace, job, model) ctrserve_cache_bytes
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail"
          description: "Triton counts them by reason in nv_inference_request_failure."

      - alert: CtrserveOverloaded
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_shed_requests_total[5m]))
            / (sum by (namespace, job, model) (rate(ctrserve_shed_requests_total[5m]))
               + sum by (namespace, job, model) (rate(ctrserve_requests_total[5m])))
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.model }} sheds {{ $value | humanizePercentage }} of its requests"
          description: "More work arrives than its instances can do. Add replicas."

      - alert: CtrserveBadRequests
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_requests_total{outcome="refused"}[5m]))
            / sum by (namespace, job, model) (rate(ctrserve_requests_total[5m]))
          > 0.01
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.model }} refuses {{ $value | humanizePercentage }} of its requests as invalid"
          description: "Each reply names the input, the row and the cause."

      - alert: CtrserveModelDown
        expr: min by (namespace, job, model) (ctrserve_model_up) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A replica does not serve {{ $labels.model }}"
          description: "Its other models are unaffected. The server's log gives the cause."

      - alert: CtrserveModelFaults
        expr: max by (namespace, job, model) (increase(ctrserve_model_faults_total[15m])) > 2
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A backend of {{ $labels.model }} keeps dying or hanging"
          description: "The model is down for some seconds each time. The server's log gives the cause."

      - alert: CtrserveVersionPassedOver
        expr: max by (namespace, job, model) (ctrserve_version_passed_over) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A version of {{ $labels.model }} cannot be served"
          description: "An older one is served instead, if there is one. The server's log gives the cause."

      - alert: CtrserveOutOfMemory
        expr: sum by (namespace, job, model) (rate(ctrserve_out_of_memory_batches_total[5m])) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Batches of {{ $labels.model }} run out of memory"
          description: "Their requests fail with UNAVAILABLE."

      - alert: CtrserveDeltaFault
        expr: max by (namespace, job, model) (ctrserve_delta_fault) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "A delta of {{ $labels.model }} is damaged, missing or cannot be applied"
          description: "The last good state is being served, and later updates wait. The server's log names the file, or the store's fault."

      - alert: CtrserveDeltaLag
        # This compares with five minutes ago, so that a delta on its way to the replicas is no lag.
        expr: |
          max by (namespace, job, model) (
            max by (namespace, job, model, version) (ctrserve_delta offset 5m)
            - min by (namespace, job, model, version) (ctrserve_delta))
          > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An instance of {{ $labels.model }} is {{ $value }} deltas behind another"
          description: "Replicas give different scores. Check how deltas reach each one's repository."

      # Only a model that is served from a remote store has the series below.
      - alert: CtrserveStoreFailures
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_store_failed_requests_total[5m]))
            / (sum by (namespace, job, model) (rate(ctrserve_store_failed_requests_total[5m]))
               + sum by (namespace, job, model) (rate(ctrserve_requests_total[5m])))
          > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail for rows that the store cannot give"
          description: "Requests whose rows are all cached are still answered. Check the store's nodes."

      - alert: CtrserveStoreDefaults
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_store_defaulted_ids_total[5m]))
            / sum by (namespace, job, model) (
                rate(ctrserve_unknown_ids_total[5m])
                + rate(ctrserve_cache_hits_total[5m]) + rate(ctrserve_cache_misses_total[5m]))
          > 0.001
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the ids for {{ $labels.model }} read default vectors for want of the store"
          description: "Scores are affected, and clients see no error. Check the store's nodes."

      - alert: CtrserveStoreNodeDown
        # This takes a minute's maximum, since an open breaker lets a trial through now and then.
        expr: max by (namespace, job, model) (max_over_time(ctrserve_store_open_breakers[1m])) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "An instance of {{ $labels.model }} cannot reach {{ $value }} of the store's nodes"
          description: "Their circuit breakers are open. Check those nodes, and the network on the way."

      - alert: CtrserveSlowStore
        expr: |
          sum by (namespace, job, model) (rate(ctrserve_store_seconds_total[5m]))
            / sum by (namespace, job, model) (rate(ctrserve_store_fetches_total[5m]) > 0)
          > 0.02
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A fetch from the store for {{ $labels.model }} takes {{ $value | humanizeDuration }} on average"
          description: "If the rows per fetch rose too, enlarge the host cache. Otherwise look at the store's load."
