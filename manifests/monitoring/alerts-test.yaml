# In each case the node `bad` has the fault, and `good` has something that looks like it.
#
#   sed '1,/^spec:/d' alerts.yaml > rules.yaml && promtool test rules alerts-test.yaml
rule_files:
  - rules.yaml
tests:
  - interval: 1m
    input_series:
      - series: up{job="sluice",instance="bad"}
        values: 1 0x30
      - series: up{job="sluice",instance="good"}
        values: 1x30
    alert_rule_test:
      - {alertname: SluiceDown, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, job: sluice}
            exp_annotations:
              summary: "The agent on bad does not answer."
              description: "Traffic goes on, but changes to Services and new pods wait. See the agent's log."
  - interval: 1m
    input_series:
      - series: sluice_watch_staleness_seconds{job="sluice",instance="bad",kind="Service"}
        values: 0+60x30
      - series: sluice_watch_staleness_seconds{job="sluice",instance="good",kind="Service"}
        values: 0 60 0x28
    alert_rule_test:
      - {alertname: SluiceWatchStale, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceWatchStale
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "The agent on bad is cut off from the API server."
              description: "The node serves what it last heard. See the agent's log."
  - interval: 1m
    input_series:
      - series: sluice_sync_failures_total{job="sluice",instance="bad"}
        values: 0+60x30
      - series: sluice_sync_failures_total{job="sluice",instance="good"}
        values: 0x17 1x12
    alert_rule_test:
      - {alertname: SluiceSyncFailing, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceSyncFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations:
              summary: "The agent on bad cannot program the kernel."
              description: "See the agent's log, and run `sluice doctor` on the node."
  - interval: 1m
    input_series:
      - series: sluice_map_entries{job="sluice",instance="bad",map="backends"}
        values: 95x30
      - series: sluice_map_capacity{job="sluice",instance="bad",map="backends"}
        values: 100x30
      - series: sluice_map_entries{job="sluice",instance="good",map="backends"}
        values: 85x30
      - series: sluice_map_capacity{job="sluice",instance="good",map="backends"}
        values: 100x30
      - series: sluice_map_entries{job="sluice",instance="good",map="flows"}
        values: 92x30
      - series: sluice_map_capacity{job="sluice",instance="good",map="flows"}
        values: 100x30
      - series: sluice_map_entries{job="sluice",instance="good",map="affinity"}
        values: 100x30
      - series: sluice_map_capacity{job="sluice",instance="good",map="affinity"}
        values: 100x30
    alert_rule_test:
      - {alertname: SluiceMapNearlyFull, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceMapNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, map: backends}
            exp_annotations:
              summary: "The map backends on bad is nearly full."
              description: "`sluice doctor` names the flag to raise."
  - interval: 1m
    input_series:
      - series: sluice_drops_total{job="sluice",instance="bad",reason="flow_quota"}
        values: 0+9x30
      - series: sluice_top_flow_holder_flows{job="sluice",instance="bad",holder="10.244.1.9"}
        values: 60000x17 stale
      - series: sluice_top_flow_holder_flows{job="sluice",instance="bad",holder="10.244.1.5"}
        values: _x18 120000x12
      - series: sluice_drops_total{job="sluice",instance="full",reason="flow_table_full"}
        values: 0+9x30
      - series: sluice_drops_total{job="sluice",instance="good",reason="flow_quota"}
        values: 9x30
      - series: sluice_dataplane_events_total{job="sluice",instance="good",event="evicted_one_shot"}
        values: 0+9000x30
      - series: sluice_top_flow_holder_flows{job="sluice",instance="good",holder="10.244.2.5"}
        values: 900000x30
    alert_rule_test:
      - {alertname: SluiceFlowTablePressure, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceFlowTablePressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "The flow table on bad has too little room. 10.244.1.5 holds the most: 120000 flows."
              description: "`sluice doctor` names the holder's pod or Service. Raise --max-flows if it needs that many."
          - exp_labels: {severity: warning, instance: full}
            exp_annotations:
              summary: "The flow table on full has too little room."
              description: "`sluice doctor` names the holder's pod or Service. Raise --max-flows if it needs that many."
  - interval: 1m
    input_series:
      - series: sluice_drops_total{job="sluice",instance="bad",reason="flow_table_full"}
        values: 0+9x30
      - series: sluice_drops_total{job="sluice",instance="good",reason="no_endpoints"}
        values: 0+9x30
    alert_rule_test:
      - {alertname: SluiceRefusingFlows, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceRefusingFlows
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, reason: flow_table_full}
            exp_annotations:
              summary: "bad refuses new flows: flow_table_full."
              description: "`sluice flows` shows who has them. Raise --max-flows, unless it is a flood."
  - interval: 1m
    input_series:
      - series: sluice_drops_total{job="sluice",instance="bad",reason="ports_exhausted"}
        values: 0+9x30
      - series: sluice_drops_total{job="sluice",instance="good",reason="ports_exhausted"}
        values: 9x30
    alert_rule_test:
      - {alertname: SluicePortsExhausted, eval_time: 3m, exp_alerts: []}
      - alertname: SluicePortsExhausted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad has run out of source ports towards some destination."
              description: "`sluice trace --drops` shows which. Reuse connections to it, or widen --to-ports."
  - interval: 1m
    input_series:
      - series: sluice_dataplane_events_total{job="sluice",instance="bad",event="tunnel_fallback"}
        values: 0+9x30
      - series: sluice_dataplane_events_total{job="sluice",instance="good",event="tunnel_fallback"}
        values: 9x30
      - series: sluice_dataplane_events_total{job="sluice",instance="good",event="flow_expired"}
        values: 0+9x30
    alert_rule_test:
      - {alertname: SluiceTunnelFallback, eval_time: 8m, exp_alerts: []}
      - alertname: SluiceTunnelFallback
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "bad hides the clients of a Service that asks to see them."
              description: "It cannot use the tunnel to a backend's node, and uses SNAT. `sluice doctor` names that node."
  - interval: 1m
    input_series:
      - series: sluice_drops_total{job="sluice",instance="bad",reason="tunnel_refused"}
        values: 0+9x30
      - series: sluice_drops_total{job="sluice",instance="good",reason="tunnel_refused"}
        values: 9x30
      - series: sluice_drops_total{job="sluice",instance="good",reason="source_range"}
        values: 0+9x30
    alert_rule_test:
      - {alertname: SluiceTunnelDropping, eval_time: 8m, exp_alerts: []}
      - alertname: SluiceTunnelDropping
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, reason: tunnel_refused}
            exp_annotations:
              summary: "bad drops the tunnel's packets: tunnel_refused."
              description: "`sluice trace --drops` shows which. Run `sluice doctor` on the nodes at both ends."
  - interval: 1m
    input_series:
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="bad",le="10"}
        values: 0x30
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="bad",le="30"}
        values: 0+5x30
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="bad",le="+Inf"}
        values: 0+5x30
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="good",le="10"}
        values: 0+5x30
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="good",le="30"}
        values: 0+5x30
      - series: kubeproxy_network_programming_duration_seconds_bucket{job="sluice",instance="good",le="+Inf"}
        values: 0+5x30
    alert_rule_test:
      - {alertname: SluiceSlowProgramming, eval_time: 3m, exp_alerts: []}
      - alertname: SluiceSlowProgramming
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: "Changes to endpoints take over ten seconds to reach bad."
              description: "This includes the control plane's time. If the agent's own sync duration is short, look there."
