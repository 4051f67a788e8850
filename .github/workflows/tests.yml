name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'push' && 360 || 90 }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
      - name: Make room for the vLLM releases
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - run: .ci/run
      - name: Run the long tests
        if: github.event_name == 'push'
        env:
          # Uncapped, their environments take 35 GB.
          VLLM_COMPAT_CACHE_GB: "25"
        run: PATH="$PWD/.ci/venv/bin:$PATH:$PWD/.ci/tools/bin" pytest -m thorough -n 2 --dist loadfile
