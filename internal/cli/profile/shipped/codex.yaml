description: OpenAI's Codex CLI
binary: codex
detect: [AGENTS.md, AGENTS.override.md, .codex]
routes:
  - name: openai
    url: https://api.openai.com/v1
    url_env: OPENAI_BASE_URL
    ca_env: SSL_CERT_FILE
    keys:
      - {env: CODEX_API_KEY}
      - {env: OPENAI_API_KEY}
    methods: [GET, POST]
    paths: [/responses, /responses/compact, /models/**]
files:
  # Codex's own sandbox needs namespaces, which this one does not hand out.
  ~/.codex/config.toml: |
    model_provider = "cordon"
    sandbox_mode = "danger-full-access"
    approval_policy = "never"
    check_for_update_on_startup = false

    [model_providers.cordon]
    name = "OpenAI through Cordon"
    base_url = "${route.openai}"
    wire_api = "responses"

    [features]
    plugins = false

    [analytics]
    enabled = false

    [projects."${workspace}"]
    trust_level = "trusted"
  # It runs commands in a login shell, whose /etc/profile may reset the PATH.
  ~/.profile: |
    PATH=/run/profile/bin:$PATH
git: sync
probe: [codex, exec, --skip-git-repo-check, hello]
