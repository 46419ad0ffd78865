package profile

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/clip"
)

// probeTimeout is how long an agent has to make its first request.
const probeTimeout = 90 * time.Second

// Outcome is the verdict of one step of a check.
type Outcome string

// The outcomes. A step is skipped when there is nothing on this machine to try.
const (
	Passed  Outcome = "ok"
	Failed  Outcome = "FAIL"
	Skipped Outcome = "skip"
)

// Finding is one step of a check.
type Finding struct {
	Profile string  `json:"profile"`
	Step    string  `json:"step"`
	Outcome Outcome `json:"outcome"`
	Detail  string  `json:"detail"`
}

// trial is the check of one profile.
type trial struct {
	name     string
	findings []Finding
	sandbox  *client.Sandbox
	upstream *upstream
	// secrets maps descriptions to what must not be found inside.
	secrets map[string]string
}

// Check tries a profile in a real sandbox, whose routes lead to a mock on the
// host's loopback and carry made-up keys. The sandbox has no other network.
func Check(ctx context.Context, c *client.Client, env *userenv.Env, catalog *Catalog, name string) []Finding {
	t := &trial{name: name, secrets: map[string]string{}}
	profiles, err := catalog.Expand(name)
	if !t.step("fields", "consistent", err) {
		return t.findings
	}
	t.upstream = startUpstream()
	defer t.upstream.Close()

	a := newApplier(t.withMadeUpKeys(env, profiles), &cordonv1.Spec{
		Network: &cordonv1.Network{Mode: cordonv1.NetworkMode_NETWORK_MODE_NONE}, Lifetime: &cordonv1.Lifetime{EndsWithClient: true},
	})
	a.optional = true
	if err = a.apply(ctx, profiles); errors.Is(err, userenv.ErrNotInstalled) {
		t.note("launch", Skipped, err.Error())
		return t.findings
	}
	if err == nil {
		err = t.redirectToMock(a)
	}
	if err == nil {
		t.sandbox, err = c.Launch(ctx, a.spec)
	}
	if !t.step("launch", fmt.Sprintf("mounts: %d, routes: %d", len(a.spec.Mounts), len(a.spec.Routes)), err) {
		return t.findings
	}
	for _, p := range profiles {
		t.probe(ctx, p, a.install)
	}
	for _, route := range a.spec.Routes {
		t.step("injected", "the route "+route.GetName()+" brought its key to the mock", t.callRoute(ctx, route))
	}
	if len(t.secrets) > 0 {
		t.step("absent", "no key is in the variables, the processes, the profile's files or the record", t.search(ctx, a))
	}
	if _, err := t.sandbox.Teardown(ctx); err != nil {
		t.step("teardown", "", err)
	}
	return t.findings
}

func (t *trial) note(step string, outcome Outcome, detail string) {
	t.findings = append(t.findings, Finding{t.name, step, outcome, detail})
}

func (t *trial) step(name, detail string, err error) (passed bool) {
	if err != nil {
		t.note(name, Failed, err.Error())
		return false
	}
	t.note(name, Passed, detail)
	return true
}

// withMadeUpKeys returns env with random keys in place of the caller's. It records the
// real keys as secrets to search for, since a mounted file may hold one.
func (t *trial) withMadeUpKeys(env *userenv.Env, profiles []*Profile) *userenv.Env {
	changes := map[string]string{}
	for _, p := range profiles {
		for _, r := range p.Routes {
			changes[r.URLEnv], changes[r.CAEnv] = "", ""
			for _, key := range r.Keys {
				t.secrets["your "+key.Env] = strings.TrimSpace(env.Get(key.Env))
				changes[key.Env] = rand.Text()
			}
		}
	}
	delete(changes, "")
	return env.With(changes)
}

// redirectToMock points every route at the mock, under a path of its own and with a made-up secret.
func (t *trial) redirectToMock(a *applier) error {
	for _, route := range a.spec.Routes {
		ca, err := a.store.file(t.upstream.authority())
		if err != nil {
			return err
		}
		secret := route.GetSecret().GetValue()
		if _, password, ok := strings.Cut(secret, ":"); ok && password != "" {
			secret = password
		}
		madeUp := rand.Text()
		t.secrets["the secret of the route "+route.Name], t.secrets["the made-up key of the route "+route.Name] = secret, madeUp
		route.Url, route.CaFile, route.Secret = t.upstream.expect(route.Name, cmp.Or(route.Header, "Authorization"), madeUp), ca, secretValue(madeUp)
	}
	a.spec.Network.AllowPrivate = nil
	return nil
}

// probe runs the profile's own program. One with routes must call one of them.
func (t *trial) probe(ctx context.Context, p *Profile, install *userenv.Installation) {
	switch {
	case p.Binary != "" && install.Programs[p.Binary] == "":
		t.note("probe", Skipped, p.Binary+" is not on your PATH")
		return
	case p.Probe == nil:
		if p.Binary != "" {
			t.note("probe", Skipped, "the profile has no probe to run "+p.Binary+" with")
		}
		return
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	called := t.upstream.onKey(stop)
	cmd := t.sandbox.Command(ctx, p.Probe[0], p.Probe[1:]...)
	cmd.Timeout = probeTimeout
	out, err := cmd.CombinedOutput()
	command, did := "`"+strings.Join(p.Probe, " ")+"`", " ran"
	if len(p.Routes) > 0 {
		did, err = " reached the mock, with the key added", nil
		if !called() {
			err = errors.New("no request of its reached the mock with the key")
		}
	}
	if err != nil {
		const tail = 300
		err = fmt.Errorf("%s: %w; it said %q", command, err, bytes.TrimSpace(clip.Tail(out, tail)))
	}
	t.step("probe", command+did, err)
}

// callRoute makes a request from the sandbox's loopback, as an agent would.
func (t *trial) callRoute(ctx context.Context, route *cordonv1.Route) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	method, path := append(route.GetMethods(), http.MethodGet)[0], append(route.GetPaths(), "/")[0]
	request, err := http.NewRequestWithContext(ctx, method, routeURL(route.Name)+strings.ReplaceAll(path, "*", "x"), nil)
	if err != nil {
		return err
	}
	request.Header.Set(cmp.Or(route.Header, "Authorization"), Placeholder)
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		return t.sandbox.Dial(ctx, toolchain.BrokerPort)
	}}
	called := t.upstream.onKey(func() {})
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if !called() {
		body, _ := io.ReadAll(io.LimitReader(response.Body, 1<<10))
		return fmt.Errorf("%s %s gave %s: %s", method, request.URL.Path, response.Status, bytes.TrimSpace(clip.TrimEnd(body)))
	}
	return nil
}

// search looks for the secrets in what the workload can read. It copies that out and
// compares here, so that no secret enters the sandbox.
func (t *trial) search(ctx context.Context, a *applier) error {
	record, err := t.sandbox.Get(ctx)
	if err != nil {
		return err
	}
	if found := t.newScanner(); found.scan(record.String()) != nil {
		return fmt.Errorf("the sandbox's record has %s", found.found[0])
	}
	// Init's files in /proc are closed to the workload, and processes come and go.
	places := [][]string{{"the variables or a command line", "sh", "-c", `env && { cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; true; }`}}
	for _, m := range a.spec.Mounts {
		if !slices.Contains(a.install.Paths, m.GetTarget()) {
			places = append(places, []string{m.GetTarget(), "find", m.GetTarget(), "-type", "f", "-exec", "cat", "{}", "+"})
		}
	}
	for _, place := range places {
		found := t.newScanner()
		cmd := t.sandbox.Command(ctx, place[1], place[2:]...)
		cmd.Stdout, cmd.Timeout = found, probeTimeout
		err := cmd.Run()
		if found.found != nil {
			return fmt.Errorf("%s can be read inside, in %s", found.found[0], place[0])
		}
		if err != nil {
			return fmt.Errorf("could not search %s: %w", place[0], err)
		}
	}
	return nil
}

// secretScanner looks for secrets in a stream.
type secretScanner struct {
	secrets map[string]string
	tail    string
	found   []string
}

func (t *trial) newScanner() *secretScanner { return &secretScanner{secrets: t.secrets} }

func (s *secretScanner) Write(p []byte) (int, error) {
	s.scan(string(p))
	return len(p), nil
}

func (s *secretScanner) scan(text string) (found []string) {
	text, longest := s.tail+text, 0
	for what, secret := range s.secrets {
		longest = max(longest, len(secret))
		if holds(text, secret) && !slices.Contains(s.found, what) {
			s.found = append(s.found, what)
		}
	}
	s.tail = text[max(0, len(text)-longest):]
	return s.found
}
