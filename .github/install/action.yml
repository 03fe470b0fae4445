name: Install bnrepro
description: Python, the CPU-only torch, and this checkout

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.12"
    - shell: bash
      run: |
        pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
        pip install .
