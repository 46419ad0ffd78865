//go:build sdk

// Package sdk installs the TypeScript and Python packages as a user would, and
// runs their pages and their own tests against the real supervisor, as Alice.
// make test-sdk builds what it needs.
package sdk

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestMain(m *testing.M) { harness.Main(m, prepare) }

// prepare makes the pages' hosts lead to a fixture.
func prepare(w *world.World) (cleanup func(), err error) {
	w.SetAddresses("example.org", world.ServerA)
	w.SetAddresses("example.net", world.ServerA)
	serveAPI(w)
	return nil, nil
}

// copyOut gives Alice a copy of something in the checkout, which she may be unable to reach.
func copyOut(t *testing.T, name, to string) {
	t.Helper()
	root := harness.NewCaller(t, "").As(harness.Root)
	harness.Mkdir(t, harness.Alice, filepath.Dir(to))
	root.Host("cp", "-r", harness.Checkout(t, name), to).OK()
	root.Host("chown", "-R", "--reference", filepath.Dir(to), to).OK()
}

// build runs a page's first step in the checkout, where make has nothing left to
// do, and returns the $CORDON in which Alice finds the packages that match.
func build(t *testing.T, page *harness.Page, pattern string) string {
	t.Helper()
	root := harness.NewCaller(t, "").As(harness.Root).In(harness.Checkout(t, ".")).Env("HOME=" + t.TempDir())
	output := root.Script(page.Block("sh", "make ") + `cd "$CORDON"; echo; echo ` + pattern).OK()
	cordon := harness.TempDir(t, harness.Alice)
	for name := range strings.FieldsSeq(output[strings.LastIndex(output, "\n")+1:]) {
		copyOut(t, name, filepath.Join(cordon, name))
	}
	return cordon
}

// runsSecondExample saves a page's second program as file, and runs it as the page says.
func runsSecondExample(t *testing.T, alice harness.Caller, page *harness.Page, file, program string) {
	t.Helper()
	harness.WriteFile(t, harness.Alice, file, program)
	alice.T(t).Env("GH_TOKEN=ghp_made0up0123456789abcdefghijklmnopqrst").Script(page.Block("sh", filepath.Base(file))).WantOut(page.Block("text", "applied"))
	if got := harness.ReadFile(t, filepath.Join(filepath.Dir(file), "site/index.html")); got != "hello\n" {
		t.Errorf("it applied %q", got)
	}
}

// runsKeptExample does the same for the program about kept sandboxes.
func runsKeptExample(t *testing.T, alice harness.Caller, page *harness.Page, file, program string) {
	t.Helper()
	harness.WriteFile(t, harness.Alice, file, program)
	alice.T(t).Script(page.Block("sh", filepath.Base(file))).WantOut(page.Block("text", "installed"))
}

// passes runs a language's own tests.
func passes(t *testing.T, c harness.Caller, command string) {
	t.Helper()
	result := c.Spawn(c.Command("bash", "-c", command)).WaitFor(5 * testenv.Patience)
	t.Log(result.Stdout, result.Stderr)
	if result.Code != 0 {
		t.Fatalf("%s exited with %d", command, result.Code)
	}
}
