# Copy this to .github/workflows/, and put your build's hosts after --allow.
name: Confined build
on: [push, pull_request]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          cache: false

      - name: Install Cordon
        run: |
          CGO_ENABLED=0 go install -trimpath github.com/cordon/cordon/cmd/...@latest
          sudo install "$(go env GOPATH)"/bin/{supctl,supervisor} /usr/local/bin

      # The report lies outside the workspace, where the build cannot touch it.
      - name: Build
        run: |
          sudo supctl run --standalone --workspace . --env PATH="$PATH" --env CI=true \
            --allow modules.example --fail-on-denied --report "$RUNNER_TEMP/cordon.json" -- make

      - name: List the hosts
        if: ${{ !cancelled() }}
        run: |
          jq -r '(.counters.hosts[]? | "- contacted `\(.host)`"), (.counters.denials[]? | "- refused `\(.host)`")' \
            "$RUNNER_TEMP/cordon.json" >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: cordon-report
          path: ${{ runner.temp }}/cordon.json
