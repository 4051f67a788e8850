name: vllm-compat
description: Check a matrix of models, chat templates and clients on vLLM releases.

inputs:
  matrix:
    description: A matrix file, or a shipped one such as quickstart.
    required: true
  vllm:
    description: Releases to use in place of the matrix's own, one SPEC a line.
    default: ""
  device:
    description: auto, cpu or cuda. With cuda, a missing or unusable GPU is an error.
    default: auto
  shard:
    description: The part to run, such as 2/3.
    default: ""
  out:
    description: The folder for the results.
    default: vllm-compat-results
  cache-key:
    description: Names the cached environments, such as by their release. Empty keeps no cache.
    default: default

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      id: python
      with:
        python-version: "3.11"
        update-environment: false

    - name: Install vllm-compat
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/vllm-compat"
        "$RUNNER_TEMP/vllm-compat/bin/pip" install --quiet "$GITHUB_ACTION_PATH"

    - name: Restore the environments
      id: restore
      if: inputs.cache-key != ''
      uses: actions/cache/restore@v4
      with:
        path: ~/.cache/vllm-compat/environments
        key: vllm-compat-${{ runner.os }}-${{ runner.arch }}-${{ steps.python.outputs.python-version }}-${{ inputs.device }}-${{ inputs.cache-key }}

    - name: Run the matrix
      shell: bash
      env:
        MATRIX: ${{ inputs.matrix }}
        RELEASES: ${{ inputs.vllm }}
        DEVICE: ${{ inputs.device }}
        SHARD: ${{ inputs.shard }}
        OUT: ${{ inputs.out }}
      run: |
        flags=("--device=$DEVICE" "--out=$OUT")
        while IFS= read -r spec; do
          if [ -n "$spec" ]; then flags+=("--vllm=$spec"); fi
        done <<< "$RELEASES"
        if [ -n "$SHARD" ]; then flags+=("--shard=$SHARD"); fi
        if [ "$DEVICE" = cuda ]; then flags+=(--require-gpu); fi
        "$RUNNER_TEMP/vllm-compat/bin/vllm-compat" run "${flags[@]}" -- "$MATRIX"

    # A failing cell is a result, and its environment is still worth keeping.
    - name: Keep the environments
      if: ${{ !cancelled() && inputs.cache-key != '' && steps.restore.outputs.cache-hit != 'true' }}
      uses: actions/cache/save@v4
      with:
        path: ~/.cache/vllm-compat/environments
        key: ${{ steps.restore.outputs.cache-primary-key }}
