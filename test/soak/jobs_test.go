package soak

import (
	"fmt"
	"maps"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/remote/rig"
)

// jobs are the life cycles that are scripts in testdata, run as a person would run them.
type jobs struct {
	user  harness.Caller
	world func(host string, h http.Handler) (undo func())
	dir   string
	kinds []string
	// scripts has each kind's text.
	scripts map[string]string

	mu sync.Mutex
	// done and repeats count, by kind, the jobs and the steps in them that had to be repeated.
	done, repeats map[string]int
	// causes counts the messages that came just before a repeat, without their ids and numbers.
	causes map[string]int
}

func newJobs(t *testing.T, s *harness.Supervisor) *jobs {
	api := rig.StartOn(t, s)
	j := &jobs{
		user: s.Env("API="+api.URL, "API_KEY="+api.Key), world: s.World.Handle, dir: s.TempDir(),
		kinds: []string{"guard", "sync", "secret", "kept", "remote"}, scripts: map[string]string{}, done: map[string]int{}, repeats: map[string]int{}, causes: map[string]int{},
	}
	if harness.HasRunsc() {
		j.kinds = append(j.kinds, "gvisor")
	}
	if *only != "" {
		j.kinds = strings.Split(*only, ",")
	}
	for _, kind := range j.kinds {
		j.scripts[kind] = harness.ReadFile(t, "testdata/prelude.sh") + harness.ReadFile(t, "testdata/"+kind+".sh")
	}
	return j
}

// kindOf returns the job that cycle n is, or "" if it is one of the API's.
func (j *jobs) kindOf(n int) string {
	if n%*jobEvery != 0 {
		return ""
	}
	return j.kinds[n / *jobEvery % len(j.kinds)]
}

func (j *jobs) run(n int) error {
	kind, key := j.kindOf(n), keyOf(n)
	defer j.world(key+".wild.test", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "Bearer token-0123456789-"+key {
			fmt.Fprint(w, "accepted")
		}
	}))()
	out, err := j.user.In(j.dir).Env("KEY="+key).Command("bash", "-c", `mkdir "$KEY" && cd "$KEY"; `+j.scripts[kind]).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%s: %w\n%s", kind, err, out[max(0, len(out)-4000):])
	}
	j.mu.Lock()
	j.done[kind]++
	j.repeats[kind] += strings.Count(string(out), "again: ")
	for _, match := range beforeRepeat.FindAllSubmatch(out, -1) {
		j.causes[fmt.Sprintf("%.300s", withDigit.ReplaceAll(match[1], []byte("N")))]++
	}
	j.mu.Unlock()
	return os.RemoveAll(j.dir + "/" + key)
}

func (j *jobs) String() string {
	var parts []string
	for _, kind := range slices.Sorted(maps.Keys(j.done)) {
		parts = append(parts, fmt.Sprintf("%d %s (%d steps repeated)", j.done[kind], kind, j.repeats[kind]))
	}
	return strings.Join(parts, ", ")
}

var beforeRepeat, withDigit = regexp.MustCompile(`(?m)^(supctl: .*)\n(?:\+.*\n)*again: `), regexp.MustCompile(`[\w/.-]*\d[\w/.-]*`)

func (j *jobs) reasons() (lines string) {
	for _, cause := range slices.SortedFunc(maps.Keys(j.causes), func(a, b string) int { return j.causes[b] - j.causes[a] }) {
		lines += fmt.Sprintf("\n%6d %s", j.causes[cause], cause)
	}
	return lines
}
