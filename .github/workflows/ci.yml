name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      # .ci/create-venvs finds this interpreter on PATH. It is the lower bound of requires-python.
      - name: Set up the runtime's oldest Python
        uses: actions/setup-python@v7
        with:
          python-version: "3.10"
      - name: Set up the default Python
        uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # a second copy of torch's CUDA wheels could fill the disk
