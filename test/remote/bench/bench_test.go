//go:build remote

// Package bench times cordon-api through E2B's SDK, beside the same work over gRPC. No timing fails it.
package bench

import (
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"time"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
	"github.com/cordon/cordon/test/testenv"
)

var (
	rounds    = flag.Int("rounds", 50, "how often each is timed")
	sandboxes = flag.Int("sandboxes", 500, "how many run at once")
)

func TestMain(m *testing.M) { harness.Main(m) }

func TestThroughTheSDK(t *testing.T) {
	testenv.Slow(t)
	s := harness.Start(t, harness.Config("disks: {size: 1GiB, max_size_per_caller: 1TiB}"))
	api, supervisor := rig.StartOn(t, s), s.Client()

	// The peer launches what cordon-api would, and runs the command that the SDK would.
	model := supervisor.Sandbox(api.Call("POST", "/sandboxes", `{"templateID":"base","timeout":3600}`).Want(http.StatusCreated).Field("sandboxID"))
	info, err := model.Get(t.Context())
	harness.Check(t, err)
	spec := info.GetSpec()
	spec.Labels, spec.Annotations = nil, nil
	run := func(box *client.Sandbox) error {
		cmd := box.Command(t.Context(), "/bin/bash", "-l", "-c", "true")
		cmd.User, cmd.Dir = "user", "/home/user"
		return cmd.Run()
	}
	// The script asks the peer for each of its turns, so that the two alternate.
	peer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		began, box, err := time.Now(), model, error(nil)
		if r.URL.Path == "/create" {
			box, err = supervisor.Launch(t.Context(), spec)
		}
		if err == nil {
			err = run(box)
		}
		took := time.Since(began)
		if err == nil && box != model {
			_, err = box.Teardown(t.Context())
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		fmt.Fprint(w, took.Seconds()*1000)
	}))
	defer peer.Close()

	bob := api.SDK(rig.Newest)
	script := bob.Spawn(bob.Command("env", "node", "bench.mjs", peer.URL, strconv.Itoa(*rounds), strconv.Itoa(*sandboxes), strconv.Itoa(api.Process.PID()), strconv.Itoa(s.PID())))
	t.Log("\n" + script.WaitFor(15*time.Minute).OK())
}
