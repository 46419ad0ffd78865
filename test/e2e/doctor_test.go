package e2e

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

type doctorCheck struct {
	Name, Detail, Remedy string
	OK                   bool
}

// wantChecks wants the named checks to have passed, or with a text, to have
// failed and to say that. Every failure must have a remedy.
func wantChecks(t *testing.T, r harness.Result, want map[string]string) {
	t.Helper()
	var report struct{ Checks []doctorCheck }
	harness.Check(t, json.Unmarshal([]byte(r.Stdout), &report))
	byName := map[string]doctorCheck{}
	for _, c := range report.Checks {
		if byName[c.Name] = c; !c.OK && c.Remedy == "" {
			t.Errorf("no remedy: %+v", c)
		}
	}
	for name, says := range want {
		if c, tried := byName[name]; !tried || c.OK != (says == "") || !strings.Contains(c.Detail+c.Remedy, says) {
			t.Errorf("the check %q is %+v, want %q", name, c, says)
		}
	}
}

func TestDoctorTriesEachFeatureAndLeavesNothing(t *testing.T) {
	s := harness.Start(t)
	s.Supctl("doctor").OK()
	before, want := s.Footprint(), map[string]string{}
	for name := range strings.SplitSeq("capabilities,namespaces,user namespaces,clone3,seccomp,overlayfs,veth,nftables,tproxy,reject,packet log,sandbox,network", ",") {
		want[name] = ""
	}
	wantChecks(t, s.Supctl("doctor", "-o", "json").WantCode(0), want)
	s.AwaitFootprint(before)
}

func TestDoctorNamesTheFeaturesThatAreMissing(t *testing.T) {
	for capability, want := range map[string]map[string]string{
		"net_admin": {"capabilities": "CAP_NET_ADMIN", "namespaces": "", "overlayfs": "", "veth": "veth", "nftables": "nf_tables", "tproxy": "nft_tproxy"},
		"sys_admin": {"capabilities": "CAP_SYS_ADMIN", "namespaces": "mnt namespace", "overlayfs": "overlay", "seccomp": ""},
	} {
		s := harness.Start(t, harness.Wrapper(testenv.RequireTool(t, "setpriv"), "--bounding-set", "-"+capability))
		wantChecks(t, s.Supctl("doctor", "-o", "json").WantCode(1), want)
	}
}

func TestDoctorSaysWhyASupervisorCannotStart(t *testing.T) {
	job := newCIJob(t)
	doctor := []string{"supctl", "doctor", "-o", "json"}
	wantChecks(t, job.As(harness.Alice).Supctl(doctor[1:]...).WantCode(1), map[string]string{"features": "sudo supctl doctor"})
	wantChecks(t, job.step(doctor...).Wait().WantCode(1), map[string]string{"supervisor": "start one", "private supervisor": "", "sandbox": ""})
	wantChecks(t, job.step(append(doctor, "--standalone")...).Wait().WantCode(0), map[string]string{"private supervisor": "", "gateway": ""})

	config := job.TempDir(harness.File{Name: "c", Content: "admin: [0]"}) + "/c"
	wantChecks(t, job.step(append(doctor, "--supervisor-config", config)...).Wait().WantCode(1),
		map[string]string{"private supervisor": `unknown key "admin"`, "tproxy": ""})

	// As in a container that was started without privileges.
	readOnly := `findmnt -nlt cgroup,cgroup2 -o target | xargs -n1 mount -o remount,bind,ro; exec "$@"`
	wantChecks(t, job.step(append([]string{"unshare", "--mount", "sh", "-ec", readOnly, "sh"}, doctor...)...).Wait().WantCode(1),
		map[string]string{"private supervisor": "writable cgroup tree", "namespaces": ""})
	job.wantNoTrace()
}

func TestSupervisorRefusesACgroupThatIsNotThere(t *testing.T) {
	root := harness.NewCaller(t, "").As(harness.Root)
	dir := root.TempDir()
	for path, says := range map[string]string{"/no/such.service": "there is no group", "cordon.service": "is not a path"} {
		root.Host(harness.Binary(t, "supervisor"), "--socket", dir+"/s", "--state-dir", dir+"/state", "--cgroup", path).
			WantCode(1).WantErr("--cgroup", says)
	}
}
