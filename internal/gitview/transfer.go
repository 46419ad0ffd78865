package gitview

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/gitview/gitdir"
)

// sandboxObjectsPath shows git the sandbox's objects, and nothing that lies
// beside them, such as alternates or a commit graph.
const sandboxObjectsPath = scratchPath + "/sandbox"

// transfer moves objects and refs with the host's git, in a scratch repository
// that has the host's format and a generated config.
type transfer struct {
	exportTask
	partial bool
	// known are the host's refs.
	known gitdir.Refs
}

func newTransfer(task exportTask, own, common *os.File) (*transfer, error) {
	host, err := gitdir.Load(gitdir.Dir{File: own}, gitdir.Dir{File: common})
	if err != nil {
		return nil, err
	}
	t := &transfer{exportTask: task, partial: host.Partial()}
	if t.known, err = host.Refs(); err != nil {
		return nil, err
	}
	shallow, err := host.Common.Optional("shallow", gitdir.MaxRefBytes)
	if err != nil {
		return nil, err
	}
	config := formatOf(host)
	if host.Reftable() {
		config["core.repositoryformatversion"], config["extensions.refstorage"] = "1", "reftable"
	}
	// The sandbox's copy is deleted afterwards, so the host's must be on disk.
	config["core.fsync"] = "all"
	config["core.bare"], config["core.multipackindex"], config["pack.usebitmaps"], config["pack.threads"] = "true", "false", "false", "2"
	files := map[string]string{"config": render(config), "HEAD": "ref: refs/heads/.invalid\n"}
	if shallow != "" {
		files["shallow"] = shallow
	}
	for name, content := range files {
		err = errors.Join(err, os.WriteFile(path.Join(scratchPath, name), []byte(content), 0o644))
	}
	if err := errors.Join(err, t.linkSandboxObjects(), t.removeLocks()); err != nil {
		return nil, err
	}
	// What is added is open to whom the repository is, which may be a group.
	info, err := os.Stat(hostObjectsPath)
	if err != nil {
		return nil, err
	}
	unix.Umask(int(^info.Mode() & 0o077))
	return t, nil
}

// removeLocks clears up after an export that was killed while it wrote refs, and
// would otherwise block every later one. A sandbox's exports take turns.
func (t *transfer) removeLocks() error {
	return filepath.WalkDir(path.Join(scratchPath, t.Prefix), func(name string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.Type().IsRegular() && strings.HasSuffix(name, ".lock") {
			return os.Remove(name)
		}
		return nil // What cannot be read matters only if git needs it, and then git says so.
	})
}

func (t *transfer) linkSandboxObjects() error {
	err := os.Mkdir(sandboxObjectsPath, 0o755)
	names := []string{"pack"}
	for i := range 256 {
		names = append(names, fmt.Sprintf("%02x", i))
	}
	for _, name := range names {
		err = errors.Join(err, os.Symlink(fmt.Sprintf("%s/%d/objects/%s", DirsPath, t.Number, name), path.Join(sandboxObjectsPath, name)))
	}
	return err
}

// git prepares a command whose own objects are in the given directory, and that
// borrows the host's.
func (t *transfer) git(objects, input string, args ...string) *exec.Cmd {
	cmd := exec.Command(t.Git, args...)
	cmd.Dir, cmd.Stdin, cmd.Stderr = scratchPath, strings.NewReader(input), &tail{}
	cmd.Env = []string{
		"PATH=" + path.Dir(t.Git), "LC_ALL=C", "GIT_DIR=" + scratchPath, "GIT_OBJECT_DIRECTORY=" + objects,
		"GIT_ALTERNATE_OBJECT_DIRECTORIES=" + strings.Join(append([]string{hostObjectsPath}, t.Alternates...), ":"),
		"GIT_CONFIG_NOSYSTEM=1", "GIT_NO_REPLACE_OBJECTS=1", "GIT_NO_LAZY_FETCH=1", "GIT_ALLOW_PROTOCOL=",
	}
	return cmd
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

// tail keeps the end of what git says, which is where it says why it gave up.
type tail struct{ text []byte }

func (t *tail) Write(p []byte) (int, error) {
	t.text = append(t.text, p...)
	t.text = t.text[max(len(t.text)-maxTextBytes/2, 0):]
	return len(p), nil
}

// send creates those of refs that bring the host something, and returns how many
// commits were new to it.
func (t *transfer) send(refs []Ref) (commits int, err error) {
	refs = slices.DeleteFunc(slices.Clone(refs), func(ref Ref) bool { return t.known[ref.Name] == ref.ID })
	if len(refs) == 0 {
		return 0, nil
	}
	isNew, commits, err := t.newCommits(refs, t.known)
	if err != nil {
		return 0, err
	}
	// A commit that only an earlier export holds needs its ref all the same: that
	// export's ref may be about to move, or to be removed.
	lasting, exports := maps.Clone(t.known), path.Dir(path.Clean(t.Prefix))+"/"
	maps.DeleteFunc(lasting, func(name, _ string) bool { return strings.HasPrefix(name, exports) })
	if len(lasting) < len(t.known) && slices.ContainsFunc(refs, func(ref Ref) bool { return !isNew[ref.ID] }) {
		isNew, _, err = t.newCommits(refs, lasting)
	}
	if err != nil {
		return 0, err
	}
	refs = slices.DeleteFunc(refs, func(ref Ref) bool {
		return !isNew[ref.ID] && t.known[ref.Name] == "" && !strings.HasPrefix(ref.Name, t.Prefix+"tags/")
	})
	if len(refs) == 0 {
		return 0, nil
	}
	if err := t.copyObjects(revisions(refs, t.known)); err != nil {
		return 0, err
	}
	var updates strings.Builder
	for _, ref := range refs {
		fmt.Fprintf(&updates, "update %s\x00%s\x00\x00", ref.Name, ref.ID)
	}
	if err := t.run(t.git(hostObjectsPath, updates.String(), "update-ref", "--no-deref", "-z", "--stdin")); err != nil {
		return 0, err
	}
	for _, ref := range refs {
		t.known[ref.Name] = ref.ID
	}
	return commits, nil
}

// revisions selects what refs lead to and known do not.
func revisions(refs []Ref, known gitdir.Refs) string {
	var lines strings.Builder
	for _, ref := range refs {
		lines.WriteString(ref.ID + "\n")
	}
	for name, id := range known {
		// The other root refs keep nothing from being pruned.
		if gitdir.IsID(id) && (name == "HEAD" || strings.HasPrefix(name, "refs/")) {
			lines.WriteString("^" + id + "\n")
		}
	}
	return lines.String()
}

// newCommits counts the commits that known do not lead to, and says which of refs' are among them.
func (t *transfer) newCommits(refs []Ref, known gitdir.Refs) (isNew map[string]bool, count int, err error) {
	isNew = map[string]bool{}
	for _, ref := range refs {
		isNew[ref.ID] = false
	}
	list := t.git(sandboxObjectsPath, revisions(refs, known), "rev-list", "--stdin")
	out, err := list.StdoutPipe()
	if err == nil {
		err = list.Start()
	}
	if err != nil {
		return nil, 0, err
	}
	for lines := bufio.NewScanner(out); lines.Scan(); count++ {
		if _, ok := isNew[lines.Text()]; ok {
			isNew[lines.Text()] = true
		}
	}
	return isNew, count, explain(list, list.Wait())
}

// copyObjects trusts nothing that was read from the sandbox's directory: the pack
// is hashed again, checked, and shown to be complete without that directory,
// before it leaves its quarantine. Git's own gc removes an abandoned one.
func (t *transfer) copyObjects(revisions string) error {
	quarantine, err := os.MkdirTemp(hostObjectsPath, "tmp_objdir-cordon-")
	if err != nil {
		return fmt.Errorf("cannot write to the host's objects: %w", errors.Unwrap(err))
	}
	defer os.RemoveAll(quarantine)
	if err := os.Mkdir(quarantine+"/pack", 0o700); err != nil {
		return err
	}
	strictness, missing := "--strict", "--missing=error"
	if t.partial {
		// The same checks of each object, without wanting all that it refers to.
		strictness, missing = "--fsck-objects", "--missing=allow-promisor"
	}
	pack := t.git(sandboxObjectsPath, revisions, "pack-objects", "--revs", "--local", "--delta-base-offset", "--stdout", "--quiet", missing)
	index := t.git(quarantine, "", "index-pack", "--stdin", strictness)
	if err := t.pipe(pack, index); err != nil {
		return err
	}
	if err := t.run(t.git(quarantine, revisions, "rev-list", "--objects", "--quiet", "--stdin", missing)); err != nil {
		return err
	}
	return admit(quarantine+"/pack", hostObjectsPath+"/pack")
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
	// Or a writer whose reader has given up would wait for ever.
	_ = stream.Close()
	return errors.Join(explain(from, from.Wait()), err)
}

// admit moves a pack. Its index goes last, since that is what makes git look.
func admit(from, to string) error {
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
	dir, err := os.Open(to)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
