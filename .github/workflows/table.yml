# Records new releases in the shipped table each week, and publishes the table and the manual to GitHub Pages.
name: table

on:
  schedule:
    - cron: "47 4 * * 1"
  workflow_dispatch:
  push:
    branches: [main]
    paths: ["compat/vllm_compat/table/**", "compat/vllm_compat/report/**", "docs/**", "mkdocs.yml"]

permissions:
  contents: read

concurrency: table

jobs:
  # This job runs newly published packages, so it gets no token that can write.
  record:
    if: github.event_name != 'push'
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for the vLLM releases
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - run: pip install --quiet --editable .
      - run: python -m vllm_compat.table record
        env:
          VLLM_COMPAT_CACHE_GB: "25"
      - uses: actions/upload-artifact@v7
        with:
          name: table
          path: compat/vllm_compat/table/table.json

  # This one takes a single data file from it, and installs nothing.
  commit:
    needs: record
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v7
        with:
          name: table
          path: ${{ runner.temp }}/recorded
      - name: Commit what is new
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          jq empty "$RUNNER_TEMP/recorded/table.json"
          cp "$RUNNER_TEMP/recorded/table.json" compat/vllm_compat/table/table.json
          git diff --quiet && exit
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          git commit --message "Record new vLLM releases" compat/vllm_compat/table/table.json
          gh auth setup-git
          git pull --rebase
          git push

  publish:
    needs: commit
    if: ${{ !cancelled() && github.ref_name == 'main' }}
    runs-on: ubuntu-latest
    permissions:
      contents: read
      id-token: write
      pages: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v6
        with:
          ref: main
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --quiet ".[docs]"
      - run: mkdocs build
      - run: python -m vllm_compat.table site site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v5
