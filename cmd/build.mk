# The tag slim leaves the MCP server out of supctl, which then starts sooner.
# grpcnotrace leaves out a debugging page that nothing serves, and its templates.
build:
	CGO_ENABLED=0 go build -trimpath -tags slim,grpcnotrace -o bin/ ./cmd/...
	CGO_ENABLED=0 go build -trimpath -o bin/supctl-mcp ./cmd/supctl
