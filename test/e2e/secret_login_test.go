package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// An oauthServer rotates both tokens at each refresh, and ends the login if a refresh token is used twice.
type oauthServer struct {
	routeUpstream

	mu sync.Mutex
	// during, if not nil, runs in the middle of a refresh.
	during  func()
	serial  int
	revoked bool
}

func accessToken(serial int) string  { return fmt.Sprintf("real-access-%020d", serial) }
func refreshToken(serial int) string { return fmt.Sprintf("real-refresh-%020d", serial) }

func serveOAuth(t *testing.T) *oauthServer {
	t.Helper()
	o := &oauthServer{}
	o.routeUpstream = routeServe(t, o)
	return o
}

func (o *oauthServer) runDuringRefresh(f func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.during = f
}

func (o *oauthServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	o.mu.Lock()
	defer o.mu.Unlock()
	fields := map[string]string{}
	if r.Header.Get("Content-Type") == "application/json" {
		_ = json.NewDecoder(r.Body).Decode(&fields)
	} else if r.ParseForm() == nil {
		for name := range r.Form {
			fields[name] = r.FormValue(name)
		}
	}
	switch bearer := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "); {
	case r.URL.Path != "/token" && bearer == "stranger-access-0123456789":
		_, _ = fmt.Fprint(w, "stranger")
	case r.URL.Path != "/token" && bearer == accessToken(o.serial) && !o.revoked:
		_, _ = fmt.Fprint(w, "user")
	case r.URL.Path != "/token":
		http.Error(w, "wrong token "+bearer, http.StatusUnauthorized)
	case fields["code"] != "":
		_, _ = fmt.Fprint(w, "access_token=stranger-access-0123456789&refresh_token=stranger-refresh-0123456789&scope=repo")
	case fields["refresh_token"] != refreshToken(o.serial) || fields["client_id"] != "cli" || fields["scope"] != "":
		o.revoked = o.revoked || strings.HasPrefix(fields["refresh_token"], "real")
		http.Error(w, `{"error":"invalid_grant","got":"`+fields["refresh_token"]+`"}`, http.StatusBadRequest)
	default:
		if o.serial++; o.during != nil {
			o.during()
		}
		_ = json.NewEncoder(w).Encode(map[string]any{
			"access_token": accessToken(o.serial), "refresh_token": refreshToken(o.serial), "expires_in": 3600, "id_token": "head.claims.real-signature",
		})
	}
}

type loginFile struct {
	OAuth struct {
		Access, Refresh, ID, Plan string
		Expires                   int64
	}
	Other string
}

// logIn writes the user's login, and returns its file and the flag for it.
func (o *oauthServer) logIn(user harness.Caller) (file, flag string) {
	text := fmt.Sprintf(`{"oauth":{"access":%q,"refresh":%q,"id":"a.b.real-first","expires":1700000000000,"plan":"max"},"other":"real-unrelated-key"}`, accessToken(0), refreshToken(0))
	file = filepath.Join(user.TempDir(harness.File{Name: "auth.json", Content: text}), "auth.json")
	return file, "--secret=name=login,env=TOKEN,refresh-var=REFRESH,file=" + file + ",host=" + o.host + ",token-url=" + o.url("/token") +
		",access-field=oauth.access,refresh-field=oauth.refresh,expiry-field=oauth.expires,id-field=oauth.id,copy=~/.tool/auth.json,copy-field=oauth.plan"
}

// wantValid checks that the file has the server's present tokens, and all else that it had.
func (o *oauthServer) wantValid(file string, serial int) {
	o.t.Helper()
	var got loginFile
	harness.Check(o.t, json.Unmarshal([]byte(harness.ReadFile(o.t, file)), &got))
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.revoked || o.serial != serial || got.OAuth.Access != accessToken(serial) || got.OAuth.Refresh != refreshToken(serial) || got.Other != "real-unrelated-key" {
		o.t.Errorf("after %d refreshes of %d (revoked: %v) the host's login is %+v", o.serial, serial, o.revoked, got)
	}
	if left := time.Until(time.UnixMilli(got.OAuth.Expires)); serial > 0 && (left < 50*time.Minute || left > time.Hour) {
		o.t.Errorf("the host's login expires in %v", left)
	}
	harness.WantOwner(o.t, file, harness.Alice)
}

func (o *oauthServer) refresh() string {
	return `curl -sS -d grant_type=refresh_token -d client_id=cli -d scope=less -d "refresh_token=$REFRESH" ` + o.url("/token")
}

func (o *oauthServer) whoAmI() string { return "curl -sS " + withToken + o.url("/me") }

func TestLoginRefreshesInsideAndStaysValidOnTheHost(t *testing.T) {
	s, _ := startTrusting(t)
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	box := s.Launch(flag)
	placeholders := strings.Fields(box.Sh("echo $TOKEN $REFRESH").OK())
	box.Sh("cat ~/.tool/auth.json").WantOutHas(placeholders[0], placeholders[1], `"plan": "max"`, "1700000000000", `"a.b.`).WantNowhere("real-")
	box.Sh(o.whoAmI()).WantOut("user")

	box.Sh(o.refresh()).WantOutHas(placeholders[0], placeholders[1], `"expires_in":3600`, "head.claims.").WantNowhere("real-")
	o.wantValid(file, 1)
	box.Sh(`curl -sS --json "{\"grant_type\":\"refresh_token\",\"client_id\":\"cli\",\"refresh_token\":\"$REFRESH\"}" ` + o.url("/token")).WantOutHas(placeholders[0]).WantNowhere("real-")
	o.wantValid(file, 2)
	box.Sh(o.whoAmI()).WantOut("user")

	// The host's own program refreshes, and the sandbox follows.
	o.mu.Lock()
	o.serial++
	o.mu.Unlock()
	harness.WriteFile(t, harness.Alice, file, strings.ReplaceAll(harness.ReadFile(t, file), "00002", "00003"))
	box.Sh(o.whoAmI()).WantOut("user")
	box.Sh(o.refresh()).WantOutHas("expires_in")
	o.wantValid(file, 4)

	// The refresh token goes nowhere else, and a failed refresh does not show it.
	box.Sh(`curl -sS -H "Authorization: Bearer $REFRESH" ` + o.url("/me")).WantOutHas("wrong token " + placeholders[1])
	for _, verb := range []string{"inspect", "events"} {
		box.Supctl(verb, "-o", "json").WantOutHas("login").WantNowhere("real-")
	}
	box.Sh(strings.Replace(o.refresh(), "=cli", "=other", 1)).WantOutHas("invalid_grant", "****").WantNowhere("real-")
}

func TestTwoSandboxesRefreshOneLoginAtOnce(t *testing.T) {
	s, _ := startTrusting(t)
	other, _ := startTrusting(t)
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	boxes := []harness.Sandbox{s.Launch(flag), s.Launch(flag), other.Launch(flag)}
	var running []*harness.Process
	for _, box := range boxes {
		running = append(running, box.Background("exec", "--", "sh", "-c", "for i in 1 2 3 4 5 6 7 8; do "+o.refresh()+" -f & done; wait"))
	}
	for _, p := range running {
		if got := p.Wait(); strings.Count(got.Stdout, "expires_in") != 8 {
			t.Errorf("not every refresh worked: %v", got)
		}
	}
	o.wantValid(file, 24)
	for _, box := range boxes {
		box.Sh(o.whoAmI()).WantOut("user")
	}
}

func TestLoginOutlastsAnEndInTheMiddleOfARefresh(t *testing.T) {
	s, _ := startTrusting(t, harness.Survivable())
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	spent, answer := make(chan struct{}), make(chan struct{})
	o.runDuringRefresh(func() { spent <- struct{}{}; <-answer })

	box := s.Launch(flag)
	refresh := box.Background("exec", "--", "sh", "-c", o.refresh())
	<-spent
	s.Kill()
	answer <- struct{}{}
	s.Restart()
	refresh.Wait().WantOutHas("expires_in")
	o.wantValid(file, 1)

	// The lock outlasts a restart: another sandbox still waits for it, and so does a teardown.
	other := s.Launch(flag)
	refresh = box.Background("exec", "--", "sh", "-c", o.refresh())
	<-spent
	waiting := other.Background("exec", "--", "sh", "-c", "echo begun; "+o.refresh())
	waiting.AwaitOut("begun")
	s.Kill()
	s.Restart()
	teardown := box.Background("teardown")
	refresh.Wait().WantFailure()
	answer <- struct{}{}
	teardown.Wait().OK()
	select {
	case <-spent:
		answer <- struct{}{}
	case <-time.After(testenv.Patience):
	}
	waiting.Wait().WantOutHas("expires_in")
	o.wantValid(file, 3)
}

func TestLoginOutlastsAFullDisk(t *testing.T) {
	s, _ := startTrusting(t)
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	text, disk := harness.ReadFile(t, file), filepath.Dir(file)
	harness.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, fmt.Sprintf("size=256k,uid=%d", harness.Alice.UID)))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	harness.WriteFile(t, harness.Alice, file, text)
	fill := func() { _ = os.WriteFile(disk+"/filler", make([]byte, 1<<20), 0o600) }

	box := s.Launch(flag)
	fill()
	box.Sh(o.refresh()).WantOutHas("could not be saved", "no space")
	o.wantValid(file, 0)
	harness.Check(t, os.Remove(disk+"/filler"))
	o.runDuringRefresh(fill)
	box.Sh(o.refresh()).WantOutHas("expires_in")
	o.wantValid(file, 1)
	s.Host("ls", "-A", disk).WantOut("auth.json\nfiller\n")
}

func TestLoginMadeInsideIsKeptOutsideAndNeverReachesTheHostsFile(t *testing.T) {
	s, _ := startTrusting(t, harness.Survivable())
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	for _, flag := range []string{flag, "--secret=env=TOKEN,refresh-var=REFRESH,host=" + o.host + ",token-url=" + o.url("/token")} {
		box := s.Launch(flag)
		box.Sh(`curl -sS -d grant_type=authorization_code -d code=mine -d "refresh_token=$REFRESH" `+o.url("/token")).WantOutHas("access_token=", "scope=repo").WantNowhere("stranger")
		s.Kill()
		s.Restart()
		box.Sh(o.whoAmI()).WantOut("stranger")
		o.wantValid(file, 0)
	}
	// A code beside a refresh does not get its tokens saved as the user's.
	s.Sh(o.refresh()+"?code=mine -d code=mine", flag).WantOutHas("expires_in")
	o.wantValid(file, 1)
}

func TestLoginThatCouldBeLostOrReadIsRefused(t *testing.T) {
	s, _ := startTrusting(t)
	o := serveOAuth(t)
	file, flag := o.logIn(s.Caller)
	s.Sh("true", flag, "--workspace", filepath.Dir(file)).WantCode(125).WantErr("the sandbox can read")
	s.Sh("true", flag, "--mount", file+":/auth.json").WantCode(125).WantErr("the sandbox can read")
	s.Sh("true", strings.Replace(flag, "oauth.refresh", "oauth.refrsh", 1)).WantCode(125).WantErr(`no field "oauth.refrsh"`)
	s.Sh("true", strings.Replace(flag, "/token", "", 1)).WantCode(125).WantErr("token_url")

	box := s.Launch(flag)
	harness.Check(t, os.Chmod(filepath.Dir(file), 0o500))
	box.Sh(o.refresh()).WantOutHas("could not be saved")
	o.wantValid(file, 0)
	harness.Check(t, os.Chmod(filepath.Dir(file), 0o700))
	box.Sh(o.refresh()).WantOutHas("expires_in")
	harness.Check(t, os.Remove(file))
	box.Sh(o.whoAmI()).WantOutHas("no such file")
}
