//go:build remote && debian

package remote

import (
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
)

// make test-interpreter downloads a minimal Debian, and the packages that the recipe installs.
func TestTheShippedRecipeBuildsATemplateForTheCodeInterpreter(t *testing.T) {
	fetched := harness.Checkout(t, ".cache/interpreter")
	t.Cleanup(harness.World(t).Handle("apt.wild.test", http.FileServer(http.Dir(fetched+"/mirror"))))
	debian, err := tarball.ImageFromPath(fetched+"/image.tar", nil)
	harness.Check(t, err)
	image := serveImage(t, "registry.wild.test", "", debian)

	api := rig.StartOn(t, harness.Start(t, harness.Config("disks: {max_size_per_caller: 12GiB, size: 3GiB}"),
		harness.Environment("SSL_CERT_FILE="+harness.World(t).CAFile)))
	bob := api.SDK(rig.Newest)
	recipe := bob.TempDir() + "/recipe"
	harness.Check(t, os.CopyFS(recipe, os.DirFS(harness.Checkout(t, "deploy/templates/code-interpreter"))))
	bob.Host("cp", "-r", recipe, ".").OK()
	bob.Spawn(bob.Command("sh", "-c", `node recipe/build.mjs "$0" 2>log || { tail -n 50 log; false; }`, image)).WaitFor(15 * time.Minute).OK()
	rig.TestFile(t, bob, "interpreter.test.mjs")
}
