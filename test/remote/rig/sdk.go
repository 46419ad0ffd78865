package rig

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// The names under which test/remote/package.json installs the SDK's versions.
const (
	Newest = "e2b"
	Old    = "e2b-old"
)

// fileTimeout bounds all the tests of one file.
const fileTimeout = 5 * time.Minute

// SDK returns Bob, in a directory with the SDKs and the files of test/remote/sdk, with node on
// his PATH and the variables that point the SDK at url. sdk.mjs there imports the package that version names.
func SDK(t testing.TB, url, key, version string) harness.Caller {
	t.Helper()
	installed := harness.Checkout(t, ".cache/remote")
	if !harness.Exists(filepath.Join(installed, "installed.json")) {
		testenv.Unavailable(t, "E2B's SDK is not installed; run make remote-sdks")
	}
	dir := harness.TempDir(t, harness.Bob)
	harness.Check(t, os.CopyFS(dir, os.DirFS(harness.Checkout(t, "test/remote/sdk"))))
	for _, name := range []string{"node", "node_modules"} {
		harness.Bind(t, harness.Bob, filepath.Join(installed, name), filepath.Join(dir, name))
	}
	return harness.NewCaller(t, "").As(harness.Bob).In(dir).AtHome(dir, "node/bin").Env(
		"E2B_API_URL="+url, "E2B_SANDBOX_URL="+url, "E2B_VOLUME_API_URL="+url, "E2B_DOMAIN="+Domain, "E2B_API_KEY="+key,
		"E2B_PACKAGE="+version, "NODE_EXTRA_CA_CERTS="+harness.World(t).CAFile)
}

// SDK returns Bob, ready to run a version of the SDK with the API's key.
func (a API) SDK(version string) harness.Caller {
	a.t.Helper()
	return SDK(a.t, a.URL, a.Key, version)
}

// Node runs a module in which Sandbox and assert are imported already, and e2b is the whole SDK.
func Node(bob harness.Caller, script string) harness.Result {
	return bob.Host("env", "node", "--input-type=module", "--eval",
		`import assert from "node:assert/strict"; import { e2b } from "./sdk.mjs"; const { Sandbox } = e2b;`+"\n"+script)
}

// Node runs such a module with the newest SDK.
func (a API) Node(script string) harness.Result {
	a.t.Helper()
	return Node(a.SDK(Newest), script)
}

var somePassed = regexp.MustCompile(`(?m)^ℹ pass [1-9]`)

// TestFile runs a file of Node's tests, and fails unless some ran and all passed.
func TestFile(t testing.TB, bob harness.Caller, file string) {
	t.Helper()
	process := bob.Spawn(bob.Command("env", "node", "--test-reporter=spec", "--test-force-exit", file))
	if output := process.WaitFor(fileTimeout).OK(); !somePassed.MatchString(output) {
		t.Errorf("no test ran:\n%s", output)
	} else if testing.Verbose() {
		t.Log(output)
	}
}

// TestSDKs runs a file of test/remote/sdk with each version of the SDK, and further variables as K=V.
func (a API) TestSDKs(file string, variables ...string) {
	a.t.Helper()
	for _, version := range []string{Newest, Old} {
		a.t.(*testing.T).Run(version, func(t *testing.T) { TestFile(t, a.T(t).SDK(version).Env(variables...), file) })
	}
}
