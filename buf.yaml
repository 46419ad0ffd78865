version: v2
modules:
  - path: proto
  # E2B's protocol, which cordon-api speaks. It is no part of the public API, or of the SDKs.
  - path: internal/remote/envd/proto
lint:
  use:
    - STANDARD
    - COMMENT_SERVICE
    - COMMENT_RPC
    - COMMENT_ENUM
breaking:
  use:
    - FILE
