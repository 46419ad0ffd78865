package handback

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxLoose is how many objects arrive as loose files and not as a pack. It is git's own default.
const maxLoose = 100

// Link joins one of a sandbox's repositories to the host's. It gives package twoway the
// checked transfer of objects, and a git that reads neither side's config.
type Link struct {
	Job
	t *transfer
}

// Open sets up a link, and removes what a killed helper has left on the host. The
// process must be in the root that EnterRoot builds.
func Open(job Job) (*Link, error) {
	t, err := newTransfer(job)
	if err == nil && job.Action != gitmsg.Pin {
		err = t.tidy()
	}
	if err != nil {
		return nil, fmt.Errorf("the host's repository: %w", err)
	}
	return &Link{job, t}, nil
}

// Repository returns the host's repository, with the config that it had at Open.
func (l *Link) Repository() *gitdir.Repository { return l.t.host }

// Worktree returns the host's worktree. Its File is nil unless the task has Host.Files.
func (l *Link) Worktree() gitdir.Dir { return gitdir.Dir{File: l.t.files} }

// Temporary returns the name for the sandbox's temporary files, which is also the owner of its locks.
func (l *Link) Temporary() string { return l.t.temporary() }

// Select makes the process create files as this link's repository wants them.
func (l *Link) Select() error { return l.t.adoptUmask() }

// Git runs git on the host's objects, and returns what it printed. env has further variables.
func (l *Link) Git(input string, env []string, args ...string) (string, error) {
	cmd := l.t.git(l.t.hostObjects(), input, args...)
	cmd.Env = append(cmd.Env, env...)
	return l.t.output(cmd)
}

// GitWithSandbox is Git, but also shows git the sandbox's objects, which have not been checked.
func (l *Link) GitWithSandbox(input string, args ...string) (string, error) {
	return l.t.output(l.t.git(l.t.allObjects(), input, args...))
}

// Scratch returns the path of a file in the repository that git runs in.
func (l *Link) Scratch(name string) string { return path.Join(l.t.scratch, name) }

// ShowTables gives git a copy of the reftables of one of the host's git directories.
func (l *Link) ShowTables(dir gitdir.Dir) error {
	_, err := l.t.copyTables(dir)
	return err
}

// UpdateTables locks the reftables of one of the host's git directories, and installs what git makes of them during update.
func (l *Link) UpdateTables(dir gitdir.Dir, update func() error) error {
	return l.t.updateTables(dir, update)
}

// KeptName returns the name beneath the sandbox's prefix for one of its refs, given the host's refs.
func (l *Link) KeptName(name, id string, host gitdir.Refs) string {
	return newNamer(l.Prefix(), host).choose(name, id)
}

// KeepIndex commits the sandbox's index to IndexRef.
func (l *Link) KeepIndex() error {
	w, err := readSandboxRepo(l.Dirs, l.Bases, l.Dir)
	if err = errors.Join(err, l.t.readKnown()); err != nil {
		return err
	}
	w.base = gitdir.Refs{}
	staged, err := l.t.commitIndexes(w, nil)
	if name := "refs/" + gitmsg.IndexRef; staged[name] != "" {
		_, err = l.t.send([]gitmsg.Ref{{Name: l.KeptName(name, staged[name], l.t.known), ID: staged[name]}})
	}
	return err
}

// SendObjects gives the host the sandbox's LFS objects, and whatever it lacks of the objects that
// ids reach. have are commits of the host's at which the search may stop. The caller must
// then check that the host has ids themselves.
func (l *Link) SendObjects(ids, have []string) error {
	dir, err := l.Dirs.Sub(l.Dir)
	if err != nil {
		return err
	}
	defer dir.Close()
	l.t.damagedLFS = nil
	if _, err := l.t.copyLFS(&sandboxRepo{Dir: dir}); err != nil {
		return err
	}
	return l.t.copyMissing(ids, have)
}

// copyMissing is copyObjects for a few objects in a large repository. It leaves out those that the
// host has, and relies on git's strict check that the host has all that a new object names.
func (t *transfer) copyMissing(ids, have []string) error {
	input := revisions(ids, nil)
	for _, id := range have {
		input += "^" + id + "\n"
	}
	if t.host.Partial() {
		return t.copyObjects(input, "")
	}
	if err := t.checkLFS(input); err != nil {
		return err
	}
	quarantine := t.quarantine()
	if err := os.MkdirAll(quarantine+"/pack", 0o700); err != nil {
		return fmt.Errorf("cannot write to the host's objects: %w", errors.Unwrap(err))
	}
	defer os.RemoveAll(quarantine)
	pack := t.git(t.hostObjects(t.sandboxObjects), input, "pack-objects", "--revs", "--local", "--delta-base-offset", "--stdout", "--quiet")
	stream, err := pack.StdoutPipe()
	if err == nil {
		err = pack.Start()
	}
	if err != nil {
		return err
	}
	reader := bufio.NewReader(stream)
	// The header ends with the number of objects. Without one, Wait says why.
	if header, _ := reader.Peek(12); len(header) == 12 {
		receive := t.git(t.hostObjects(quarantine), "", "index-pack", "--stdin", "--strict"+harmlessFlaws)
		count := binary.BigEndian.Uint32(header[8:])
		if count < maxLoose {
			receive = t.git(t.hostObjects(quarantine), "", "unpack-objects", "-q", "--strict"+harmlessFlaws)
		}
		if receive.Stdin = reader; count > 0 {
			err = t.run(receive)
		}
	}
	// Without this close, the writer would block for ever once the reader has failed.
	if err != nil {
		_ = stream.Close()
	}
	if err := errors.Join(explain(pack, pack.Wait()), err); err != nil {
		return err
	}
	if packs, _ := os.ReadDir(quarantine + "/pack"); len(packs) > 0 {
		return movePack(quarantine+"/pack", t.objects+"/pack")
	}
	return moveLoose(quarantine, t.objects)
}

// moveLoose moves loose objects between object directories, and waits until their names are on disk.
func moveLoose(from, to string) error {
	names, _ := filepath.Glob(from + "/[0-9a-f][0-9a-f]/[0-9a-f]*") // The pattern is well formed.
	dirs := map[string]bool{}
	for _, name := range names {
		target := to + strings.TrimPrefix(name, from)
		dirs[to], dirs[path.Dir(target)] = true, true
		if err := errors.Join(os.MkdirAll(path.Dir(target), 0o777), os.Rename(name, target)); err != nil {
			return err
		}
	}
	for dir := range dirs {
		if err := syncDir(dir); err != nil {
			return err
		}
	}
	return nil
}

// Synced says what of a repository package twoway has brought to the host.
type Synced struct {
	// Agreed are the refs as both sides last had them.
	Agreed gitdir.Refs
	// Seen are the refs of a running sandbox as the round has left them, or nil. A later round carries what has changed since.
	Seen gitdir.Refs
	// Stash says that the stashes have arrived, and Checkout that HEAD, the index and any merge or rebase have.
	Stash, Checkout bool
	// Worktrees names the linked worktrees whose checkouts have arrived.
	Worktrees []string
}

// rebase makes the repository's work only what synced does not cover.
func (w *sandboxRepo) rebase(synced *Synced) {
	w.synced, w.base = synced, maps.Clone(synced.Agreed)
	if synced.Seen != nil {
		maps.DeleteFunc(w.refs, func(name, _ string) bool { return !strings.HasPrefix(name, "refs/worktrees/") })
		maps.Copy(w.refs, synced.Seen)
	}
	for _, name := range synced.Worktrees {
		delete(w.refs, "refs/worktrees/"+name+"/HEAD")
	}
	if _, w.base["HEAD"] = w.base.Resolve("HEAD"); synced.Stash {
		w.base["refs/stash"] = w.refs["refs/stash"]
	}
}

func (w *sandboxRepo) hasSyncedCheckout() bool { return w.synced != nil && w.synced.Checkout }

// sendDangling gives the host the sandbox's other objects, with no ref, as they would be without a sandbox.
func (t *transfer) sendDangling(own ownObjects) error {
	missing := maps.Clone(own.blobs)
	for _, id := range slices.Concat(own.commits, own.trees) {
		missing[id] = true
	}
	arrived, err := t.existing(slices.Collect(maps.Keys(missing)), "")
	for _, id := range arrived {
		delete(missing, id)
	}
	if err != nil || len(missing) == 0 {
		return err
	}
	var have []string
	if _, head := t.known.Resolve("HEAD"); head != "" {
		have = append(have, head)
	}
	return t.copyMissing(slices.Collect(maps.Keys(missing)), have)
}
