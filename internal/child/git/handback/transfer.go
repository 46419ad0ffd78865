package handback

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// transfer moves objects and refs with the host's git, in a scratch repository
// that has the host's format and a generated config.
type transfer struct {
	gitmsg.Task
	places
	// files and lfs are Task.Host.Files and Task.Host.LFS, and may be nil.
	files, lfs *os.File
	host       *gitdir.Repository
	// known are the host's refs, without the pins of other sandboxes.
	known gitdir.Refs
	// damagedLFS are the LFS objects that the host lacks, and that do not match their hashes.
	damagedLFS []string
	// linkObjects fills sandboxObjects, when git first needs it. Most helpers never get that far.
	linkObjects func() error
}

// newTransfer sets up the scratch repository. It leaves known empty.
func newTransfer(job Job) (*transfer, error) {
	task, received := job.Task, job.Files
	own, common := received.Get(cmp.Or(task.Host.Own, task.Host.Common)), received.Get(task.Host.Common)
	host, err := gitdir.Load(gitdir.Dir{File: own}, gitdir.Dir{File: common})
	if err != nil {
		return nil, err
	}
	t := &transfer{Task: task, places: placesOf(task), files: received.Get(task.Host.Files), lfs: received.Get(task.Host.LFS), host: host}
	shallow, err := host.Common.Optional("shallow", gitdir.MaxRefBytes)
	if err != nil {
		return nil, err
	}
	config := host.Format()
	if host.Reftable() {
		config["core.repositoryformatversion"], config["extensions.refstorage"] = "1", "reftable"
	}
	if task.Action != gitmsg.Pin {
		// The sandbox's copy is deleted afterwards, so the host's must be on disk.
		config["core.fsync"] = "all"
	}
	config["core.bare"], config["core.multipackindex"], config["pack.usebitmaps"], config["pack.threads"] = "true", "false", "false", "2"
	files := map[string]string{"config": config.Render(), "HEAD": "ref: refs/heads/.invalid\n"}
	if shallow != "" {
		files["shallow"] = shallow
	}
	t.linkObjects, err = sync.OnceValue(t.linkSandboxObjects), t.emptyScratch()
	for name, content := range files {
		err = errors.Join(err, os.WriteFile(path.Join(t.scratch, name), []byte(content), 0o644))
	}
	if task.Action == gitmsg.Export || task.Action == gitmsg.Follow || task.Action == gitmsg.Forecast {
		err = errors.Join(err, os.Mkdir(t.madeObjects, 0o755))
	}
	if err != nil {
		return nil, err
	}
	return t, t.adoptUmask()
}

// emptyScratch removes what an earlier task of this helper has left in the scratch repository.
func (t *transfer) emptyScratch() error {
	entries, err := os.ReadDir(t.scratch)
	for _, entry := range entries {
		if entry.Name() != "refs" { // That is the host's.
			err = errors.Join(err, os.RemoveAll(path.Join(t.scratch, entry.Name())))
		}
	}
	return err
}

// adoptUmask gives new files the group and other permissions of the host's object directory.
func (t *transfer) adoptUmask() error {
	info, err := os.Stat(t.objects)
	if err == nil {
		unix.Umask(int(^info.Mode() & 0o077))
	}
	return err
}

func (t *transfer) readKnown() (err error) {
	t.known, err = t.host.Refs()
	maps.DeleteFunc(t.known, func(name, _ string) bool { return gitmsg.IsPin(name) && !strings.HasPrefix(name, t.PinPrefix()) })
	return err
}

func (t *transfer) linkSandboxObjects() error {
	err := os.Mkdir(t.sandboxObjects, 0o755)
	names := []string{"pack"}
	for i := range 256 {
		names = append(names, fmt.Sprintf("%02x", i))
	}
	for _, name := range names {
		err = errors.Join(err, os.Symlink(path.Join(gitmsg.DirsPath, t.Dir, "objects", name), path.Join(t.sandboxObjects, name)))
	}
	return err
}

// hostObjects lists the host's object directories, after any that are given.
func (t *transfer) hostObjects(first ...string) []string {
	dirs := append(first, t.objects)
	for _, alternate := range t.Host.Alternates {
		if alternate != 0 {
			dirs = append(dirs, t.alternate(alternate))
		}
	}
	return dirs
}

// allObjects lists the sandbox's object directories as well as the host's. A command that uses
// them writes to t.madeObjects, from which objects reach the host only through copyObjects.
func (t *transfer) allObjects() []string { return t.hostObjects(t.madeObjects, t.sandboxObjects) }

// git prepares a command that reads from the given object directories, and writes to the first.
func (t *transfer) git(objects []string, input string, args ...string) *exec.Cmd {
	cmd := exec.Command(t.Git, args...)
	if cmd.Err == nil && slices.Contains(objects, t.sandboxObjects) {
		cmd.Err = t.linkObjects()
	}
	cmd.Dir, cmd.Stdin, cmd.Stderr = t.scratch, strings.NewReader(input), &tail{}
	cmd.Env = []string{
		"PATH=" + path.Dir(t.Git), "LC_ALL=C", "GIT_DIR=" + t.scratch, "GIT_OBJECT_DIRECTORY=" + objects[0],
		"GIT_ALTERNATE_OBJECT_DIRECTORIES=" + strings.Join(objects[1:], ":"),
		"GIT_CONFIG_NOSYSTEM=1", "GIT_NO_REPLACE_OBJECTS=1", "GIT_NO_LAZY_FETCH=1", "GIT_ALLOW_PROTOCOL=",
	}
	return cmd
}

// output runs a command, and returns what it printed, without the last newline.
func (t *transfer) output(cmd *exec.Cmd) (string, error) {
	out, err := cmd.Output()
	return strings.TrimSuffix(string(out), "\n"), explain(cmd, err)
}

func (t *transfer) run(cmd *exec.Cmd) error { return explain(cmd, cmd.Run()) }

func explain(cmd *exec.Cmd, err error) error {
	if err == nil {
		return nil
	}
	if said := cmd.Stderr.(*tail).text; len(said) > 0 {
		return fmt.Errorf("git %s: %s", cmd.Args[1], said)
	}
	return fmt.Errorf("git %s: %w", cmd.Args[1], err)
}

// tail keeps the end of git's standard error, which says why git failed.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p...)
	t.text = t.text[max(len(t.text)-gitmsg.MaxTextBytes/2, 0):]
	return len(p), nil
}

// send copies the objects of those refs that the host needs, and creates the refs. It returns
// how many commits were new to the host.
func (t *transfer) send(refs []gitmsg.Ref) (commits int, err error) {
	refs = slices.DeleteFunc(slices.Clone(refs), func(ref gitmsg.Ref) bool { return t.known[ref.Name] == ref.ID })
	if len(refs) == 0 {
		return 0, nil
	}
	isNew, err := t.newCommits(refs, t.known)
	if err != nil {
		return 0, err
	}
	commits = len(isNew)
	// A commit that only a pin or an earlier export reaches still needs its own ref,
	// since the pin or the earlier ref may be about to move or be removed.
	lasting := maps.Clone(t.known)
	maps.DeleteFunc(lasting, func(name, _ string) bool { return strings.HasPrefix(name, gitmsg.ExportsPrefix) || gitmsg.IsPin(name) })
	if len(lasting) < len(t.known) && slices.ContainsFunc(refs, func(ref gitmsg.Ref) bool { return !isNew[ref.ID] }) {
		isNew, err = t.newCommits(refs, lasting)
	}
	if err != nil {
		return 0, err
	}
	refs = slices.DeleteFunc(refs, func(ref gitmsg.Ref) bool {
		return !isNew[ref.ID] && t.known[ref.Name] == "" && !strings.HasPrefix(ref.Name, t.Prefix()+"tags/")
	})
	if len(refs) == 0 {
		return 0, nil
	}
	if err := t.copyObjects(revisions(idsOf(refs), t.known), ""); err != nil {
		return 0, err
	}
	if err := t.updateRefs(refs); err != nil {
		return 0, err
	}
	return commits, nil
}

func idsOf(refs []gitmsg.Ref) (ids []string) {
	for _, ref := range refs {
		ids = append(ids, ref.ID)
	}
	return ids
}

// revisions returns input for git's --stdin that selects what ids reach and known do not.
func revisions(ids []string, known gitdir.Refs) string {
	var lines strings.Builder
	for _, id := range ids {
		lines.WriteString(id + "\n")
	}
	for name, id := range known {
		// Root refs other than HEAD keep nothing from being pruned.
		if gitmsg.IsID(id) && (name == "HEAD" || strings.HasPrefix(name, "refs/")) {
			lines.WriteString("^" + id + "\n")
		}
	}
	return lines.String()
}

// newCommits returns the commits that refs lead to and known do not.
func (t *transfer) newCommits(refs []gitmsg.Ref, known gitdir.Refs) (map[string]bool, error) {
	list, err := t.output(t.git(t.allObjects(), revisions(idsOf(refs), known), "rev-list", "--stdin"))
	isNew := map[string]bool{}
	for id := range strings.FieldsSeq(list) {
		isNew[id] = true
	}
	return isNew, err
}

// commit writes a commit of Cordon's own. The same arguments give the same id.
func (t *transfer) commit(objects []string, tree string, parents []string, unixTime int64, message string) (string, error) {
	var text strings.Builder
	text.WriteString("tree " + tree + "\n")
	for _, parent := range parents {
		text.WriteString("parent " + parent + "\n")
	}
	fmt.Fprintf(&text, "author %s %d +0000\ncommitter %[1]s %[2]d +0000\n\n%s\n", "Cordon <cordon@cordon.invalid>", max(unixTime, 0), message)
	return t.output(t.git(objects, text.String(), "hash-object", "-t", "commit", "-w", "--stdin"))
}

// join writes a commit that keeps all of commits from being pruned, and has the first one's files.
func (t *transfer) join(objects, commits []string, unixTime int64, message string) (string, error) {
	tree, err := t.output(t.git(objects, "", "rev-parse", "--verify", commits[0]+"^{tree}"))
	if err != nil {
		return "", err
	}
	return t.commit(objects, tree, commits, unixTime, message)
}

// copyObjects copies the objects that revisions select to the host. It trusts nothing from the
// sandbox's directory: the pack is hashed again, checked, and shown to be complete without that
// directory before it leaves quarantine. ignored lists checks to skip, as git's --strict takes them.
func (t *transfer) copyObjects(revisions, ignored string) error {
	if err := t.checkLFS(revisions); err != nil {
		return err
	}
	quarantine := t.quarantine()
	if err := os.MkdirAll(quarantine+"/pack", 0o700); err != nil {
		return fmt.Errorf("cannot write to the host's objects: %w", errors.Unwrap(err))
	}
	defer os.RemoveAll(quarantine)
	strictness, missing := "--strict"+ignored, "--missing=error"
	if t.host.Partial() {
		// This makes the same checks of each object, without requiring the objects that it refers to.
		strictness, missing = "--fsck-objects", "--missing=allow-promisor"
	}
	pack := t.git(t.allObjects(), revisions, "pack-objects", "--revs", "--delta-base-offset", "--stdout", "--quiet", missing)
	index := t.git(t.hostObjects(quarantine), "", "index-pack", "--stdin", strictness)
	if err := t.pipe(pack, index); err != nil {
		return err
	}
	if err := t.run(t.git(t.hostObjects(quarantine), revisions, "rev-list", "--objects", "--quiet", "--stdin", missing)); err != nil {
		return err
	}
	return movePack(quarantine+"/pack", t.objects+"/pack")
}

func (t *transfer) pipe(from, to *exec.Cmd) error {
	stream, err := from.StdoutPipe()
	if err == nil {
		err = from.Start()
	}
	if err != nil {
		return err
	}
	to.Stdin = stream
	err = t.run(to)
	// Without this close, the writer would block for ever once the reader has failed.
	_ = stream.Close()
	return errors.Join(explain(from, from.Wait()), err)
}

// movePack moves a pack between directories. Its index goes last, since git finds a pack by its index.
func movePack(from, to string) error {
	if err := os.MkdirAll(to, 0o777); err != nil {
		return err
	}
	for _, extension := range []string{"pack", "rev", "idx"} {
		names, _ := filepath.Glob(from + "/pack-*." + extension) // The pattern is well formed.
		for _, name := range names {
			if err := os.Rename(name, path.Join(to, path.Base(name))); err != nil {
				return err
			}
		}
	}
	return syncDir(to)
}

func syncDir(name string) error {
	dir, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
