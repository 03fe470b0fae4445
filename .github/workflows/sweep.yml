name: Sweep

on:
  workflow_dispatch:
    inputs:
      sweep:
        description: A shipped sweep, or a TOML file in the repository
        default: fig1
      require:
        description: The claims that must hold, separated by spaces
        default: mnist-faster mnist-higher mnist-stable

permissions:
  contents: read

env:
  SWEEP: ${{ inputs.sweep }}
  REQUIRE: ${{ inputs.require }}

jobs:
  shard:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3]
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/install
      - run: bnrepro sweep "$SWEEP" --shard ${{ matrix.shard }}/${{ strategy.job-total }} --out results/runs/sweep
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: results/runs/sweep

  join:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: ./.github/install
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          merge-multiple: true
          path: results/runs/sweep
      - name: Join the shards, training only what is missing
        run: bnrepro sweep "$SWEEP" --out results/runs/sweep
      - run: bnrepro report --figures results/figures
      - uses: actions/upload-artifact@v4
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
