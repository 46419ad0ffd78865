package e2e

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// scheduleCoverEtc covers a file of /etc in the test world's mount namespace. The
// function that it returns sets the lines that are added to the original's.
func scheduleCoverEtc(t *testing.T, name string) func(lines string) {
	t.Helper()
	target := "/etc/" + name
	original := harness.ReadFile(t, target)
	cover := filepath.Join(harness.TempDir(t, harness.Root, harness.File{Name: name, Content: original}), name)
	harness.Check(t, unix.Mount(cover, target, "", unix.MS_BIND, ""))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(target, unix.MNT_DETACH)) })
	return func(lines string) { harness.WriteFile(t, harness.Root, cover, original+lines) }
}

func TestScheduleHasOnlyTheGroupsAndTheAccessThatItsOwnerHasAtEachRun(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	harness.World(t)
	setUsers, setGroups := scheduleCoverEtc(t, "passwd"), scheduleCoverEtc(t, "group")
	const socketGroup, team = "sandboxers:x:43000:scheduler\n", "team:x:43001:scheduler\n"
	setUsers(fmt.Sprintf("scheduler:x:%d:%d::/:/bin/sh\n", harness.Alice.UID, harness.Alice.GID))
	setGroups(socketGroup + team)
	s := harness.Start(t, harness.Flags("--socket-group", "43000"))
	// A session keeps the groups that it began with.
	session := s.As(harness.User{UID: harness.Alice.UID, GID: harness.Alice.GID, Groups: []uint32{43000, 43001}})
	dir := s.TempDir()
	scheduleAdd(session, "job", "id -G; touch ran", "--workspace", dir).OK()
	session.Supctl("schedule", "run", "job").WantOut("42001 43000 43001\n")
	setGroups(socketGroup)
	session.Supctl("schedule", "run", "job").WantOut("42001 43000\n")

	// A group that it joins gives it nothing, and yet binds it.
	scheduleAdd(session, "online", "id -G", "--allow", "a.test").OK()
	setGroups(socketGroup + "interns:x:43002:scheduler\n")
	session.Supctl("schedule", "run", "online").WantOut("42001 43000\n")
	s.Reload("network: {group_ceilings: {43002: {rules: [b.test]}}}")
	session.Supctl("schedule", "run", "online").WantCode(125).WantErr("a.test")

	setGroups(team)
	harness.Check(t, os.Remove(dir+"/ran"))
	s.Stop()
	scheduleBackdate(t, s, "job")
	s.Restart()
	testenv.Eventually(t, "the clock to try the schedule", func() bool { return len(scheduleRuns(session, "job")) == 3 })
	session.Supctl("schedule", "logs", "job", "--run", "3", "--wait").WantErr("no access to the supervisor's socket")
	if harness.Exists(dir + "/ran") {
		t.Error("it ran")
	}
	scheduleAdd(session, "another", "true").WantCode(125).WantErr("no access to the supervisor's socket")

	setGroups(socketGroup)
	session.Supctl("schedule", "run", "job").OK()
	setUsers("")
	session.Supctl("schedule", "run", "job").WantCode(125).WantErr("no longer exists")
}

func TestScheduleOfAUidWithNoAccountRunsWhileItsGidOpensTheSocket(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	scheduleAdd(s.As(harness.User{UID: harness.Alice.UID, GID: harness.Alice.GID, Groups: []uint32{43001}}), "job", "id -G").OK()
	s.Supctl("schedule", "run", "job").WantOut("42001\n")
	harness.Check(t, os.Chown(s.Socket, 0, 43001))
	s.As(harness.Root).Supctl("schedule", "run", "job", "--owner", fmt.Sprint(harness.Alice.UID)).WantCode(125).WantErr("no access to the supervisor's socket")
}

func TestScheduleOfARootThatWasNoAdminNeverGetsRootsRights(t *testing.T) {
	s := harness.Start(t, harness.Config("admins: []"))
	root, dir := s.As(harness.Root), s.TempDir(harness.File{Name: "token", Content: "0123456789"})
	harness.Check(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(dir+"/token", 0o644)))
	scheduleAdd(root, "before", "echo ${#TOKEN}", "--env-from-file", "TOKEN="+dir+"/token").OK()
	s.Reload("admins: [0]")
	harness.Check(t, os.Chmod(dir+"/token", 0o600))
	root.Supctl("schedule", "run", "before").WantCode(125).WantErr("permission denied")
	scheduleAdd(root, "after", "echo ${#TOKEN}", "--env-from-file", "TOKEN="+dir+"/token").OK()
	root.Supctl("schedule", "run", "after").WantOut("10\n")
}

func TestScheduleIsNotLedElsewhereByAPathThatIsSwappedLater(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	root, private := s.As(harness.Root), harness.TempDir(t, harness.Root, harness.File{Name: "token", Content: "short"})
	home := s.TempDir(harness.File{Name: "token", Content: "first"}, harness.File{Name: "key-1", Content: "one"})
	alice := s.In(home)
	alice.Script("mkdir app data && ln -s key-1 key").OK()
	scheduleAdd(root, "job", "echo $TOKEN $KEY; ls /data", "--workspace", home+"/app", "--mount", home+"/data:/data",
		"--env-from-file", "TOKEN="+home+"/token", "--env-from-file", "KEY="+home+"/key").OK()
	for name, target := range map[string]string{"app": private, "data": "app", "token": private + "/token", "key": private + "/token"} {
		alice.Script(fmt.Sprintf("mv %s aside && ln -s %s %[1]s", name, target)).OK()
		root.Supctl("schedule", "run", "job").WantCode(125).WantErr(home+"/"+name, "it leads to", "add the schedule again")
		alice.Script(fmt.Sprintf("rm %s && mv aside %[1]s", name)).OK()
	}

	// What is replaced in its place still counts, as does a link that stays in its directory.
	alice.Script("rmdir app && mkdir app && echo second >new && mv new token && echo two >key-2 && ln -sf key-2 key").OK()
	root.Supctl("schedule", "run", "job").WantOut("second two\n")
	harness.Check(t, os.Chown(home+"/app", int(harness.Bob.UID), int(harness.Bob.GID)))
	root.Supctl("schedule", "run", "job").WantCode(125).WantErr("it belongs to uid")
}

func TestScheduleReadsItsSecretsAtEachRunWithItsOwnersRightsAndStoresNone(t *testing.T) {
	s, seen := harness.Start(t), make(chan string, 2)
	up := routeServe(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { seen <- r.Header.Get("Authorization") }))
	keys, work := s.TempDir(), s.TempDir(harness.File{Name: "token", Content: "first"})
	harness.WriteFile(t, harness.Alice, keys+"/key", "first")
	scheduleAdd(s.Caller, "job", "curl -sS $CORDON_BROKER_URL/api/; echo $TOKEN ${#TOKEN}", "--workspace", work, "--env", "MODE=a-setting",
		"--route", "name=api,url=https://"+up.host+",ca="+s.World.CAFile+",file="+keys+"/key", "--env-from-file", "TOKEN="+work+"/token").OK()
	for _, secret := range []string{"5ecret-one", "5ecret-two"} {
		harness.WriteFile(t, harness.Alice, keys+"/key", secret+"\n")
		harness.WriteFile(t, harness.Alice, work+"/token", "\ufeff"+secret+"\r\n")
		s.Supctl("schedule", "run", "job").WantOut("********** 10\n")
		if got := <-seen; got != "Bearer "+secret {
			t.Errorf("the upstream got %q", got)
		}
	}
	root := s.As(harness.Root)
	root.Host("grep", "-rq", "a-setting", s.StateDir).OK()
	root.Host("grep", "-rq", "5ecret", s.StateDir).WantCode(1)
	s.Supctl("schedule", "inspect", "job", "-o", "json").WantOutHas("MODE").WantNowhere("a-setting")

	harness.Check(t, os.Chmod(work+"/token", 0))
	s.Supctl("schedule", "run", "job").WantCode(125).WantErr(`env_from_files["TOKEN"]`, "permission denied")
	// As an earlier run could have done.
	s.In(work).Script("ln -sf " + keys + "/key token").OK()
	s.Supctl("schedule", "run", "job").WantCode(125).WantErr("a workload could have planted it")
}
