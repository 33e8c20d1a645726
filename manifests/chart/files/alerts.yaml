groups:
  - name: launcher-populator
    rules:
      - alert: LauncherPopulatorNoLeader
        expr: absent(fma_populator_leader{job="launcher-populator"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica leads, so lost launchers are not replaced. Read /readyz on each replica.

      - alert: LauncherPoolShort
        # Cordoned and tainted nodes are left out: someone closed them on purpose.
        expr: |
          max by (namespace, lcfg_name) (
            fma_populator_launchers_short{job="launcher-populator"}
            - fma_populator_launchers_blocked{job="launcher-populator"}
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.lcfg_name }} is {{ $value }} launchers short. Run launcher-populator status."

      - alert: LauncherRequestersWaiting
        expr: max by (namespace, lcfg_name) (fma_populator_requesters_waiting{job="launcher-populator"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requesters wait for a {{ $labels.lcfg_name }} launcher. Run launcher-populator status."

      - alert: LaunchersStuck
        expr: |
          max by (namespace, lcfg_name, phase) (
            fma_launcher_pod_count{job="launcher-populator", phase=~"stuck_.*"}
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} launchers of {{ $labels.lcfg_name }} are {{ $labels.phase }}. Run launcher-populator status."

      - alert: LauncherPolicyInvalid
        expr: max by (namespace, lpp_name) (fma_populator_policy_invalid{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Policy {{ $labels.lpp_name }} is invalid. Its status.errors says why."

      - alert: LauncherConfigMalformed
        expr: max by (namespace, lcfg_name) (fma_populator_config_malformed{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Config {{ $labels.lcfg_name }} is malformed. Its status.errors says why."

      - alert: LauncherPopulatorWatchStale
        expr: max by (instance, resource) (fma_populator_watch_age_seconds{job="launcher-populator"}) > 180
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} hears nothing of {{ $labels.resource }}. Check its path to the API server."

      - alert: LauncherRolloutHalted
        expr: max by (namespace, lcfg_name) (fma_populator_rollout_halted{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A new template of {{ $labels.lcfg_name }} is halted. Run launcher-populator rollout status {{ $labels.lcfg_name }}."

      - alert: LauncherRequestersStranded
        expr: max by (cause) (fma_populator_requesters_stranded{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} requesters will never be served: {{ $labels.cause }}. Their RequesterStranded Events say more."

      - alert: LauncherPolicySuspect
        # A policy for a node pool that is scaled to zero is suspect too, so this pages nobody.
        expr: max by (namespace, lpp_name) (fma_populator_policy_suspect{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "Policy {{ $labels.lpp_name }} has a count yet asks for no launcher. Run launcher-populator status."

      - alert: LauncherPopulatorGoPopulatorRunning
        expr: max(fma_populator_go_populators{job="launcher-populator"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: FMA's Go populator runs in a namespace that we serve, and the two undo each other's work. Stop one.

      - alert: LauncherModelCrashLooping
        expr: max by (namespace, model) (fma_populator_model_crash_looping{job="launcher-populator"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps failing to start. Run launcher-populator explain isc/{{ $labels.model }}."

      - alert: LauncherHashMismatch
        expr: max by (namespace, lcfg_name) (fma_populator_hash_mismatch{job="launcher-populator"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "FMA's binder uses none of our {{ $labels.lcfg_name }} launchers, as it computes another hash. Check FMA's version."

      - alert: LauncherPopulatorInternalError
        # Most halts end when a retry succeeds, and there is one every 10 s.
        expr: max by (instance, stage) (fma_populator_halts{job="launcher-populator"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "An internal error has halted work in the stage {{ $labels.stage }}. The log of {{ $labels.instance }} has its trace."

      - alert: LauncherSparesMissing
        # A busy fleet lacks spares for good reason, so this pages nobody.
        expr: max by (namespace, lcfg_name) (fma_populator_spares_missing{job="launcher-populator", kind="declared"}) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} declared spares of {{ $labels.lcfg_name }} are missing. Run launcher-populator status."
