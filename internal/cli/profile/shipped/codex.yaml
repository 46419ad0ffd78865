description: OpenAI's Codex CLI
binary: codex
companions: [rg]
# Outside npm, these lie beside the program. Without the first, no command of the model's runs.
beside: [codex-code-mode-host, codex-package.json, codex-path, codex-resources, ../codex-package.json, ../codex-path, ../codex-resources]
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
      ~/.codex/config.toml: |
        model_provider = "cordon"

        [model_providers.cordon]
        name = "OpenAI through Cordon"
        base_url = "${route.openai}"
        wire_api = "responses"
        env_http_headers = { OpenAI-Organization = "OPENAI_ORGANIZATION", OpenAI-Project = "OPENAI_PROJECT" }
    login:
      file: ~/.codex/auth.json
      how: run `codex login`, with cli_auth_credentials_store = "file"
      before: [OPENAI_API_KEY]
      # The models and the account. Not the user's conversations, connectors or cloud tasks.
      hosts:
        - GET,POST https://chatgpt.com/backend-api/codex/responses/**
        - POST https://chatgpt.com/backend-api/codex/alpha/search
        - GET https://chatgpt.com/backend-api/codex/models
        - GET https://chatgpt.com/backend-api/wham/accounts/check
        - GET https://chatgpt.com/backend-api/wham/usage
        - GET https://chatgpt.com/backend-api/wham/settings/user
        - GET https://chatgpt.com/backend-api/wham/config/**
      token_url: https://auth.openai.com/oauth/token
      access_field: tokens.access_token
      refresh_field: tokens.refresh_token
      id_field: tokens.id_token
      copy_fields: [auth_mode, tokens.account_id, last_refresh]
      # A JSON Web Token that expires in 2100. Codex refreshes when the server refuses the real one.
      placeholder: eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJjb3Jkb24iLCJleHAiOjQxMDI0NDQ4MDB9.Y29yZG9u
quiet: [ab.chatgpt.com, chatgpt.com]
# No setting stops this request. Were it refused, the user would be offered the whole host at each start.
agent_hosts: ['GET https://raw.githubusercontent.com/openai/codex/main/announcement_tip.toml']
pass_env: [OPENAI_ORGANIZATION, OPENAI_PROJECT]
moved:
  ~/.codex: $CODEX_HOME
variables:
  - {file: ~/.codex/auth.json, field: OPENAI_API_KEY, name: OPENAI_API_KEY}
  - {file: ~/.codex/config.toml, field: openai_base_url, name: OPENAI_BASE_URL}
instructions: ~/.codex/AGENTS.md
seed:
  - path: ~/.codex/config.toml
    omit: [model_provider, model_providers, '*_base_url', '*_credentials_store', projects, otel, plugins, marketplaces, sandbox_*,
      default_permissions, permissions, profiles.*.sandbox_mode, profiles.*.model_provider, log_dir, sqlite_home]
  - path: ~/.codex/AGENTS.md
  - path: ~/.codex/AGENTS.override.md
  - path: ~/.codex/prompts
  - path: ~/.codex/rules
  - path: ~/.codex/agents
  - path: ~/.codex/skills
  - path: ~/.agents/skills
defaults:
  ~/.codex/config.toml: |
    approval_policy = "never"
  # It runs commands in a login shell, whose /etc/profile may reset the PATH.
  ~/.profile: |
    PATH=${CORDON_PATH:-/run/profile/bin:$PATH}
files:
  # Codex's own sandbox needs namespaces, which this one hands out only with --nested.
  ~/.codex/config.toml: |
    sandbox_mode = "danger-full-access"
    check_for_update_on_startup = false

    [features]
    plugins = false
    apps = false
    # Its socket would lie in the home, where a parallel sandbox would find it and have its commands run here.
    daemon_auto_start = false

    [analytics]
    enabled = false

    [projects."${workspace}"]
    trust_level = "trusted"
git: sync
probe: [codex, exec, --skip-git-repo-check, hello]
