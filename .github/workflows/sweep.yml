name: Sweep

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      sweep:
        description: A shipped sweep, or a TOML file in the repository
        default: fig1
      require:
        description: The claims that must hold, separated by spaces
        default: mnist-faster mnist-higher mnist-stable
      accept:
        description: Make these runs the new baselines, after a change that you intended
        type: boolean
        default: false

permissions:
  contents: read

env:
  SWEEP: ${{ inputs.sweep || 'fig1' }}
  REQUIRE: ${{ github.event_name == 'schedule' && 'mnist-faster mnist-higher mnist-stable' || inputs.require }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/install
      - run: bnrepro sweep "$SWEEP" --force --shard ${{ matrix.shard }}/${{ strategy.job-total }} --out results/runs/sweep
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: results/runs/sweep

  join:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: ./.github/install
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          merge-multiple: true
          path: results/runs/sweep
      - name: Join the shards, training only what is missing
        run: bnrepro sweep "$SWEEP" --out results/runs/sweep
      - run: bnrepro report --figures results/figures
      - uses: actions/upload-artifact@v7
        with:
          name: report
          path: |
            results/report.html
            results/figures
            results/runs/sweep/summary.csv
      - name: Gate on the verdicts
        run: |
          read -ra claims <<< "$REQUIRE"
          bnrepro verify "${claims[@]/#/--require=}"
      - name: Fetch the last runs that passed
        if: ${{ !inputs.accept }}
        uses: actions/cache/restore@v6
        with:
          path: passed
          key: passed-${{ env.SWEEP }}/${{ github.run_id }}
          restore-keys: passed-${{ env.SWEEP }}/
      # Against the last night alone, accuracy could slide by almost the tolerance every night.
      - name: Fetch the pinned runs
        id: pinned
        if: ${{ !inputs.accept }}
        uses: actions/cache/restore@v6
        with:
          path: pinned
          key: pinned-${{ env.SWEEP }}/${{ github.run_id }}
          restore-keys: pinned-${{ env.SWEEP }}/
      - name: Gate on what got worse
        shell: bash
        run: |
          say() { tee -a "$GITHUB_STEP_SUMMARY"; }
          worse=false
          for baseline in passed pinned; do
            printf '\n## Against the %s runs\n\n' "$baseline" | say
            if [ -d "$baseline" ]; then
              bnrepro compare "$baseline" results/runs/sweep | say || worse=true
            else
              echo "There are none to compare with, so tonight's runs take their place." | say
            fi
          done
          if "$worse"; then
            echo 'If you intended this change, start this workflow by hand and tick "accept".' | say
            exit 1
          fi
          rm -rf passed
          cp -r results/runs/sweep passed
          test -d pinned || cp -r results/runs/sweep pinned
      - uses: actions/cache/save@v6
        with:
          path: passed
          key: passed-${{ env.SWEEP }}/${{ github.run_id }}
      - uses: actions/cache/save@v6
        if: ${{ !steps.pinned.outputs.cache-matched-key }}
        with:
          path: pinned
          key: pinned-${{ env.SWEEP }}/${{ github.run_id }}
