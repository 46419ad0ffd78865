package profile

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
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
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/trustmsg"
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

// Check tries a profile in a real sandbox, whose routes and secrets lead to a mock on the
// host's loopback and carry made-up keys. None of the profile's hosts is allowed.
func Check(ctx context.Context, c *client.Client, env *userenv.Env, catalog *Catalog, name string) []Finding {
	t := &trial{name: name, secrets: map[string]string{}}
	profiles, err := catalog.Expand(name)
	if !t.step("fields", "consistent", err) {
		return t.findings
	}
	t.upstream = startUpstream()
	defer t.upstream.Close()

	a := newApplier(t.withMadeUpKeys(env, profiles), &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}})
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
	if !t.step("launch", fmt.Sprintf("mounts: %d, routes: %d, secrets: %d", len(a.spec.Mounts), len(a.spec.Routes), len(a.spec.Secrets)), err) {
		return t.findings
	}
	for _, p := range profiles {
		t.probe(ctx, p, a.install)
	}
	for _, r := range a.spec.Routes {
		t.step("injected", "the route "+r.GetName()+" brought its key to the mock", t.callRoute(ctx, r))
	}
	for _, secret := range a.spec.Secrets {
		t.step("injected", "the secret "+secret.GetName()+" brought its token to the mock", t.callSecret(ctx, secret))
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
			changes[r.URLEnv], changes[r.CAEnv], changes[r.HeadersEnv] = "", "", ""
			for _, key := range r.Keys {
				t.secrets["your "+key.Env] = strings.TrimSpace(env.Get(key.Env))
				changes[key.Env] = rand.Text()
			}
		}
		for _, s := range p.Secrets {
			changes[s.CAEnv] = ""
			for _, name := range s.Env {
				t.secrets["your "+name], changes[name] = strings.TrimSpace(env.Get(name)), rand.Text()
			}
		}
	}
	delete(changes, "")
	return env.With(changes)
}

// redirectToMock points every route and secret at the mock, under a path of its own and with a
// made-up token, and takes away the profiles' other hosts.
func (t *trial) redirectToMock(a *applier) error {
	a.spec.Network = nil
	if len(a.spec.Routes)+len(a.spec.Secrets) == 0 {
		return nil
	}
	ca, err := a.store.file(t.upstream.authority())
	for _, r := range a.spec.Routes {
		r.Url, r.Secret = t.replaceToken("route "+r.GetName(), r.GetName(), r.GetHeader(), r.GetSecret())
		r.CaFile = ca
	}
	for _, s := range a.spec.Secrets {
		// The first rule stands for them all, with its methods and path.
		methods, _, pattern := scope.Split(scope.Scope{Methods: s.GetMethods(), Paths: s.GetPaths()}.Entries(s.GetHosts())[0])
		var base string
		base, s.Secret = t.replaceToken("secret "+s.GetName(), s.GetName(), s.GetHeader(), s.GetSecret())
		if len(pattern) <= 1 {
			pattern = "/**"
		}
		s.Hosts, s.Methods, s.Paths = []string{cmp.Or(methods, http.MethodGet) + " " + base + strings.TrimSuffix(pattern, "/.")}, nil, nil
		s.CaFile, s.Placeholder = ca, cmp.Or(s.GetPlaceholder(), Placeholder+"-"+rand.Text())
	}
	return err
}

// replaceToken makes up a token in place of old, and records both as secrets to search for. It
// returns the URL at which the mock expects the new token in header.
func (t *trial) replaceToken(label, name, header string, old *cordonv1.Secret) (url string, madeUp *cordonv1.Secret) {
	token := rand.Text()
	t.secrets["the token of the "+label], t.secrets["the made-up key of the "+label] = route.Password(old.GetValue()), token
	return t.upstream.expect(name, cmp.Or(header, "Authorization"), token), client.SecretValue(token)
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
func (t *trial) callRoute(ctx context.Context, r *cordonv1.Route) error {
	method, pattern := append(r.GetMethods(), http.MethodGet)[0], append(r.GetPaths(), "/")[0]
	return t.call(ctx, brokerPort, nil, method, routeURL(r.GetName())+pattern, r.GetHeader(), Placeholder)
}

// callSecret makes a request with the placeholder that the secret's only rule allows. It trusts only the
// sandbox's CA.
func (t *trial) callSecret(ctx context.Context, s *cordonv1.HostSecret) error {
	bundle, err := t.sandbox.Command(ctx, "cat", trustmsg.Dir+"/ca.pem").Output()
	if err != nil {
		return fmt.Errorf("read the sandbox's CA: %w", err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(bundle)
	methods, url, _ := strings.Cut(s.GetHosts()[0], " ")
	method, _, _ := strings.Cut(methods, ",")
	return t.call(ctx, t.upstream.port(), roots, strings.ToUpper(method), url, s.GetHeader(), s.GetPlaceholder())
}

// call sends a request with a placeholder in header to a port of the sandbox's loopback, and fails
// unless the mock gets the token. Each star in url is replaced by a letter.
func (t *trial) call(ctx context.Context, port uint16, roots *x509.CertPool, method, url, header, placeholder string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, strings.ReplaceAll(url, "*", "x"), nil)
	if err != nil {
		return err
	}
	request.Header.Set(cmp.Or(header, "Authorization"), placeholder)
	transport := &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots},
		DialContext: func(context.Context, string, string) (net.Conn, error) { return t.sandbox.Dial(ctx, port) },
	}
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
