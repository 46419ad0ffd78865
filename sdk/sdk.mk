# The TypeScript and Python packages; the Makefile includes this. Their stubs are
# generated when a package is built, so they cannot fall behind proto/.

SDK_CACHE := .cache/sdk
SDK_PROTOS := $(wildcard proto/cordon/v1/*.proto sdk/proto/cordon/sdk/*.proto)

TS_VERSION := $(shell sed -n 's/^  "version": "\(.*\)",$$/\1/p' sdk/typescript/package.json)
TS_PACKAGE := bin/cordon-sdk-$(TS_VERSION).tgz
TS_TOOLS := sdk/typescript/node_modules/.package-lock.json

PY_VERSION := $(shell sed -n 's/^version = "\(.*\)"$$/\1/p' sdk/python/pyproject.toml)
PY_PACKAGE := bin/cordon_sdk-$(PY_VERSION)-py3-none-any.whl
PY_TOOLS := $(SDK_CACHE)/python/made-by
PYTHON := '$(CURDIR)/$(SDK_CACHE)/python/bin/python'

.PHONY: sdk-typescript sdk-python lint-sdk test-sdk

sdk-typescript: $(TS_PACKAGE)
sdk-python: $(PY_PACKAGE)

$(TS_TOOLS): sdk/typescript/package-lock.json
	@scripts/need typescript
	cd sdk/typescript && npm ci --ignore-scripts --cache ../../$(SDK_CACHE)/npm

$(TS_PACKAGE): $(TS_TOOLS) $(SDK_PROTOS) $(wildcard sdk/typescript/src/*.ts sdk/typescript/*.json sdk/typescript/*.yaml)
	@mkdir -p bin
	cd sdk/typescript && npm pack --loglevel warn --pack-destination ../../bin

$(PY_TOOLS): sdk/python/requirements-dev.txt
	scripts/python-env $(@D) $<

$(PY_PACKAGE): $(PY_TOOLS) $(SDK_PROTOS) $(wildcard sdk/python/src/cordon/*.py) sdk/python/pyproject.toml
	rm -rf sdk/python/src/cordon/{v1,sdk}
	$(PYTHON) -m grpc_tools.protoc -I proto -I sdk/proto --{python,pyi}_out=sdk/python/src $(SDK_PROTOS)
	$(PYTHON) -m grpc_tools.protoc -I proto --grpc_python_out=sdk/python/src proto/cordon/v1/supervisor.proto
	touch sdk/python/src/cordon/{v1,sdk}/__init__.py
	cd sdk/python && $(PYTHON) -m hatchling build --target wheel --directory ../../bin

lint-sdk: $(TS_PACKAGE) $(PY_PACKAGE)
	cd sdk/typescript && npm run --silent lint
	cd sdk/python && $(PYTHON) -m ruff check && $(PYTHON) -m ruff format --diff && $(PYTHON) -m mypy
	cd deploy/templates/code-interpreter && $(PYTHON) -m ruff check && $(PYTHON) -m ruff format --diff && $(PYTHON) -m mypy

# The test world has no registry, so its installs come from this cache.
$(SDK_CACHE)/npm/registry: sdk/typescript/package-lock.json | $(TS_PACKAGE)
	rm -rf $(SDK_CACHE)/npm-trial
	npm install --loglevel error --no-audit --no-fund --ignore-scripts --cache $(@D) --prefix $(SDK_CACHE)/npm-trial \
		./$(TS_PACKAGE) tsx@4 "@modelcontextprotocol/client@$$(node -p 'require("./sdk/typescript/package.json").devDependencies["@modelcontextprotocol/client"]')"
	rm -rf $(SDK_CACHE)/npm-trial
	npm config get registry >$@

test-sdk: build $(TS_PACKAGE) $(PY_PACKAGE) $(SDK_CACHE)/npm/registry
	@scripts/need sdk
	@echo "Python's packages came from $$(cat $(PY_TOOLS))"
	umask 022; CGO_ENABLED=0 CORDON_TEST_BIN='$(CURDIR)/bin' \
		go test -count=1 -tags sdk -exec "'$(PRIVILEGED)'" ./test/sdk $(TESTFLAGS)
