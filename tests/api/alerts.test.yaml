rule_files: [../../manifests/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'fma_populator_leader{job="launcher-populator", instance="a"}', values: 1x5 0x10}
      - {series: 'fma_populator_leader{job="launcher-populator", instance="b"}', values: 0x6 1x3 stale}
    alert_rule_test:
      - {eval_time: 9m, alertname: LauncherPopulatorNoLeader, exp_alerts: []}
      - eval_time: 14m
        alertname: LauncherPopulatorNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica leads, so lost launchers are not replaced. Read /readyz on each replica.

  # Two instances report at once, as they can for one scrape after a failover.
  - interval: 1m
    input_series:
      - {series: 'fma_populator_launchers_short{job="launcher-populator", instance="a", lcfg_name="c"}', values: 3x20}
      - {series: 'fma_populator_launchers_blocked{job="launcher-populator", instance="a", lcfg_name="c"}', values: 1x20}
      - {series: 'fma_populator_launchers_short{job="launcher-populator", instance="b", lcfg_name="c"}', values: 3x20}
      - {series: 'fma_populator_launchers_blocked{job="launcher-populator", instance="b", lcfg_name="c"}', values: 1x20}
      - {series: 'fma_populator_launchers_short{job="launcher-populator", lcfg_name="cordoned"}', values: 4x20}
      - {series: 'fma_populator_launchers_blocked{job="launcher-populator", lcfg_name="cordoned"}', values: 4x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: LauncherPoolShort, exp_alerts: []}
      - eval_time: 16m
        alertname: LauncherPoolShort
        exp_alerts:
          - exp_labels: {severity: warning, lcfg_name: c}
            exp_annotations: {summary: c is 2 launchers short. Run launcher-populator status.}

  - interval: 1m
    input_series:
      - {series: 'fma_populator_requesters_waiting{job="launcher-populator", namespace="ns", lcfg_name="c"}', values: 2x20}
      - {series: 'fma_launcher_pod_count{job="launcher-populator", lcfg_name="c", phase="stuck_starting"}', values: 2x20}
      - {series: 'fma_launcher_pod_count{job="launcher-populator", lcfg_name="c", phase="unbound"}', values: 9x20}
      - {series: 'fma_populator_policy_invalid{job="launcher-populator", lpp_name="p"}', values: 1x20}
      - {series: 'fma_populator_policy_invalid{job="launcher-populator", lpp_name="fine"}', values: 0x20}
      - {series: 'fma_populator_config_malformed{job="launcher-populator", lcfg_name="c"}', values: 1x20}
      - {series: 'fma_populator_watch_age_seconds{job="launcher-populator", instance="a", resource="pods"}', values: 0+60x20}
      - {series: 'fma_populator_watch_age_seconds{job="launcher-populator", instance="a", resource="nodes"}', values: 55x20}
    alert_rule_test:
      - {eval_time: 4m, alertname: LauncherRequestersWaiting, exp_alerts: []}
      - {eval_time: 4m, alertname: LaunchersStuck, exp_alerts: []}
      - {eval_time: 4m, alertname: LauncherPolicyInvalid, exp_alerts: []}
      - {eval_time: 4m, alertname: LauncherConfigMalformed, exp_alerts: []}
      - {eval_time: 4m, alertname: LauncherPopulatorWatchStale, exp_alerts: []}
      - eval_time: 11m
        alertname: LauncherRequestersWaiting
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ns, lcfg_name: c}
            exp_annotations: {summary: 2 requesters wait for a c launcher. Run launcher-populator status.}
      - eval_time: 11m
        alertname: LaunchersStuck
        exp_alerts:
          - exp_labels: {severity: warning, lcfg_name: c, phase: stuck_starting}
            exp_annotations: {summary: 2 launchers of c are stuck_starting. Run launcher-populator status.}
      - eval_time: 11m
        alertname: LauncherPolicyInvalid
        exp_alerts:
          - exp_labels: {severity: warning, lpp_name: p}
            exp_annotations: {summary: Policy p is invalid. Its status.errors says why.}
      - eval_time: 11m
        alertname: LauncherConfigMalformed
        exp_alerts:
          - exp_labels: {severity: warning, lcfg_name: c}
            exp_annotations: {summary: Config c is malformed. Its status.errors says why.}
      - eval_time: 11m
        alertname: LauncherPopulatorWatchStale
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, resource: pods}
            exp_annotations: {summary: a hears nothing of pods. Check its path to the API server.}

  - interval: 1m
    input_series:
      - {series: 'fma_populator_rollout_halted{job="launcher-populator", lcfg_name="c"}', values: 1x20}
      - {series: 'fma_populator_rollout_halted{job="launcher-populator", lcfg_name="mended"}', values: 1x3 0x17}
      - {series: 'fma_populator_requesters_stranded{job="launcher-populator", cause="launcher_failed"}', values: 2x20}
      - {series: 'fma_populator_requesters_stranded{job="launcher-populator", cause="server_config_missing"}', values: 0x20}
      - {series: 'fma_populator_policy_suspect{job="launcher-populator", lpp_name="p"}', values: 1x20}
      - {series: 'fma_populator_policy_suspect{job="launcher-populator", lpp_name="fine"}', values: 0x20}
      # Every replica exports this one.
      - {series: 'fma_populator_go_populators{job="launcher-populator", instance="a"}', values: 0x3 1x17}
      - {series: 'fma_populator_go_populators{job="launcher-populator", instance="b"}', values: 0x3 1x17}
    alert_rule_test:
      - {eval_time: 4m, alertname: LauncherRolloutHalted, exp_alerts: []}
      - {eval_time: 4m, alertname: LauncherRequestersStranded, exp_alerts: []}
      - {eval_time: 4m, alertname: LauncherPolicySuspect, exp_alerts: []}
      - {eval_time: 5m, alertname: LauncherPopulatorGoPopulatorRunning, exp_alerts: []}
      - eval_time: 7m
        alertname: LauncherRolloutHalted
        exp_alerts:
          - exp_labels: {severity: warning, lcfg_name: c}
            exp_annotations: {summary: A new template of c is halted. Run launcher-populator rollout status c.}
      - eval_time: 7m
        alertname: LauncherRequestersStranded
        exp_alerts:
          - exp_labels: {severity: warning, cause: launcher_failed}
            exp_annotations:
              summary: "2 requesters will never be served: launcher_failed. Their RequesterStranded Events say more."
      - eval_time: 7m
        alertname: LauncherPolicySuspect
        exp_alerts:
          - exp_labels: {severity: info, lpp_name: p}
            exp_annotations: {summary: Policy p has a count yet asks for no launcher. Run launcher-populator status.}
      - eval_time: 7m
        alertname: LauncherPopulatorGoPopulatorRunning
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: FMA's Go populator runs in a namespace that we serve, and the two undo each other's work. Stop one.

  - interval: 1m
    input_series:
      - {series: 'fma_populator_model_crash_looping{job="launcher-populator", model="chat"}', values: 1x40}
      - {series: 'fma_populator_hash_mismatch{job="launcher-populator", lcfg_name="c"}', values: 0x2 1x38}
      - {series: 'fma_populator_spares_missing{job="launcher-populator", lcfg_name="c", kind="declared"}', values: 2x40}
      - {series: 'fma_populator_spares_missing{job="launcher-populator", lcfg_name="d", kind="learnt"}', values: 5x40}
    alert_rule_test:
      - {eval_time: 0m, alertname: LauncherModelCrashLooping, exp_alerts: []}
      - {eval_time: 2m, alertname: LauncherHashMismatch, exp_alerts: []}
      - {eval_time: 29m, alertname: LauncherSparesMissing, exp_alerts: []}
      - eval_time: 2m
        alertname: LauncherModelCrashLooping
        exp_alerts:
          - exp_labels: {severity: warning, model: chat}
            exp_annotations: {summary: chat keeps failing to start. Run launcher-populator explain isc/chat.}
      - eval_time: 5m
        alertname: LauncherHashMismatch
        exp_alerts:
          - exp_labels: {severity: critical, lcfg_name: c}
            exp_annotations:
              summary: FMA's binder uses none of our c launchers, as it computes another hash. Check FMA's version.
      - eval_time: 31m
        alertname: LauncherSparesMissing
        exp_alerts:
          - exp_labels: {severity: info, lcfg_name: c}
            exp_annotations: {summary: 2 declared spares of c are missing. Run launcher-populator status.}

  - interval: 1m
    input_series:
      - {series: 'fma_populator_halts{job="launcher-populator", instance="a", stage="index"}', values: 1x10}
      - {series: 'fma_populator_halts{job="launcher-populator", instance="a", stage="preload"}', values: 1x2 0x8}
      - {series: 'fma_populator_halts{job="launcher-populator", instance="b", stage="index"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: LauncherPopulatorInternalError, exp_alerts: []}
      - eval_time: 6m
        alertname: LauncherPopulatorInternalError
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stage: index}
            exp_annotations: {summary: An internal error has halted work in the stage index. The log of a has its trace.}
