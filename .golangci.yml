version: "2"

run:
  build-tags: [faults, agents, sdk, dist, manual, clients, containers, upgrade, debian, nested, remote, fleet]

linters:
  default: standard
  enable:
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - gocheckcompilerdirectives
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - wastedassign
  settings:
    depguard:
      rules:
        # test/layout checks the direction of the imports within the module.
        product:
          files: ["!$test", "!**/test/**"]
          deny:
            - pkg: log$
              desc: logs go through log/slog
            - pkg: github.com/cordon/cordon/test
              desc: test helpers stay out of the binaries
    misspell:
      # No locale: the prose is British, while the names of APIs are American.
      mode: restricted
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    generated: strict
    presets: [std-error-handling, common-false-positives]

formatters:
  enable: [gofmt]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
