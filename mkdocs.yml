site_name: vllm-compat
site_dir: site/manual
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Will my fine-tune serve?:
      - checkpoints.md
      - fine-tunes.md
      - templates.md
      - tools.md
      - gpus.md
  - Can I upgrade?:
      - lookup.md
      - upgrade.md
      - deployments.md
      - requests.md
      - servers.md
  - What is behind this report?:
      - triage.md
  - Which releases does my framework fit?:
      - clients.md
      - tests.md
      - live.md
      - ci.md
      - builds.md
  - Reference:
      - results.md
      - matrix.md
      - model-checks.md
      - architectures.md
      - parsers.md
      - environments.md
      - limits.md
      - performance.md
      - glossary.md
  - Internals:
      - internals.md
      - blame.md
