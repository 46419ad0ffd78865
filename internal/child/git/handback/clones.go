package handback

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// modulesDir holds the git directories of submodules, under names that may have slashes.
	modulesDir = "modules"
	// harmlessFlaws are the fsck errors, ignored in a clone, that the published history of many projects has.
	harmlessFlaws = "=zeroPaddedFilemode=ignore,zeroPaddedDate=ignore,badTimezone=ignore,badDate=ignore,badEmail=ignore," +
		"missingEmail=ignore,missingSpaceBeforeDate=ignore,missingSpaceBeforeEmail=ignore,missingNameBeforeEmail=ignore"
)

// findClones returns the submodules that were cloned into w, and have a repository on
// the host. Attach and Export make an empty one where there is none.
func (t *transfer) findClones(w *sandboxRepo) (clones []gitmsg.Clone, err error) {
	dirs := []string{modulesDir}
	for i := 0; i < len(dirs); i++ {
		dir := dirs[i]
		if info, statErr := w.Lstat(dir + "/HEAD"); i > 0 && statErr == nil && !info.IsDir() {
			clone, cloneErr := t.attachClone(w, dir)
			if cloneErr != nil {
				err = errors.Join(err, fmt.Errorf("the submodule %q: %w", strings.TrimPrefix(dir, modulesDir+"/"), cloneErr))
			} else if t.host.Own.Has(dir + "/HEAD") {
				clones = append(clones, clone)
			}
			continue
		}
		names, listErr := w.List(dir)
		if !errors.Is(listErr, unix.ENOTDIR) {
			err = errors.Join(err, listErr)
		}
		for _, name := range slices.Sorted(slices.Values(names)) {
			dirs = append(dirs, dir+"/"+name)
		}
		if len(dirs) > gitmsg.MaxClones {
			return clones, fmt.Errorf("more than %d submodules were cloned", gitmsg.MaxClones)
		}
	}
	return clones, err
}

// attachClone creates the host's repository for a clone, if the action calls for that. Once
// the sandbox has ended, it also points the clone's .git file to that repository.
func (t *transfer) attachClone(w *sandboxRepo, dir string) (gitmsg.Clone, error) {
	clone := gitmsg.Clone{Dir: dir}
	if !clone.Valid() {
		return clone, errors.New("its name is not a plain path")
	}
	sub, err := w.Sub(dir)
	if err != nil {
		return clone, err
	}
	defer sub.Close()
	source, err := gitdir.Load(sub, sub)
	if err != nil {
		return clone, err
	}
	var pointer string
	clone.Worktree, pointer = t.findWorktree(dir, source.Config["core.worktree"])
	// Git sets core.worktree once it has finished cloning.
	if t.Action != gitmsg.Export && t.Action != gitmsg.Attach || !t.Ended && source.Config["core.worktree"] == "" {
		return clone, nil
	}
	switch head, _ := t.host.Own.Text(dir+"/HEAD", unix.PathMax); {
	case !t.host.Own.Has(dir + "/HEAD"):
		err = t.createClone(clone, source)
	case t.Action == gitmsg.Export && head == t.unfilledHead()+"\n":
		// The clone may have been moved since.
		err = t.configureClone(clone, source)
	}
	if err != nil {
		return clone, err
	}
	// The .git file must stay as it is while the sandbox runs, since git there uses it.
	if !t.Ended || !strings.HasSuffix(pointer, path.Join(gitmsg.DirsPath, t.Dir, dir)) {
		return clone, nil
	}
	files, err := gitdir.Dir{File: t.files}.Sub(clone.Worktree)
	if err != nil {
		return clone, err
	}
	defer files.Close()
	target, err := filepath.Rel(path.Join(t.Host.Worktree, clone.Worktree), path.Join(t.Host.GitDir, dir))
	if err = errors.Join(err, files.Remove(t.temporary())); err != nil {
		return clone, err
	}
	return clone, t.replace(files, ".git", "gitdir: "+target+"\n")
}

// findWorktree returns where a clone is checked out, and what its .git there points to.
// named is its core.worktree, which ends in the path from the superproject's top, but
// may begin with directories that only the sandbox has.
func (t *transfer) findWorktree(dir, named string) (worktree, pointer string) {
	for rest, ok := named, t.files != nil; ok; _, rest, ok = strings.Cut(rest, "/") {
		if !gitmsg.IsPlainPath(rest) {
			continue
		}
		text, _ := gitdir.Dir{File: t.files}.Text(rest+"/.git", unix.PathMax)
		if target, ok := strings.CutPrefix(strings.TrimSpace(text), "gitdir: "); ok && strings.HasSuffix(target, "/"+dir) {
			return rest, target
		}
	}
	// With copy-on-write, the files are not on the host yet. Where they are, a place without such a .git could be a link to anywhere.
	if rest, ok := strings.CutPrefix(gitdir.Resolve(path.Join(t.Host.GitDir, dir), named), t.Host.Worktree+"/"); ok && t.files == nil && gitmsg.IsPlainPath(rest) {
		return rest, ""
	}
	return "", ""
}

// unfilledHead returns the HEAD that marks a repository as made by createClone and not yet filled by fillClone.
func (t *transfer) unfilledHead() string { return "ref: " + t.Prefix() + "unfilled" }

// createClone makes an empty repository on the host.
func (t *transfer) createClone(clone gitmsg.Clone, source *gitdir.Repository) error {
	host := t.host.Own
	for above := path.Dir(clone.Dir); above != modulesDir; above = path.Dir(above) {
		if host.Has(above + "/HEAD") {
			return fmt.Errorf("on the host it would lie inside the git directory %s", above)
		}
	}
	// An interrupted attempt may have left objects, refs and config.
	names, err := host.List(clone.Dir)
	if err != nil || slices.ContainsFunc(names, func(name string) bool { return !slices.Contains([]string{"objects", "refs", "config"}, name) }) {
		return errors.Join(err, fmt.Errorf("the host has something else at %s", clone.Dir))
	}
	if err := errors.Join(host.MkdirAll(clone.Dir+"/objects"), host.MkdirAll(clone.Dir+"/refs"), t.configureClone(clone, source)); err != nil {
		return err
	}
	// HEAD goes last, since it makes the directory a repository.
	return t.replace(host, clone.Dir+"/HEAD", t.unfilledHead()+"\n")
}

// configureClone generates the config of a clone's repository on the host. The only URL
// it may contain is one that the user has already accepted with git submodule init.
func (t *transfer) configureClone(clone gitmsg.Clone, source *gitdir.Repository) error {
	config := gitdir.Config{"core.repositoryformatversion": "0", "core.bare": "false", "remote.origin.fetch": "+refs/heads/*:refs/remotes/origin/*"}
	if source.SHA256() {
		config["core.repositoryformatversion"], config["extensions.objectformat"] = "1", "sha256"
	}
	if url := t.host.Config["submodule."+strings.TrimPrefix(clone.Dir, modulesDir+"/")+".url"]; url != "" {
		config["remote.origin.url"] = url
	}
	if clone.Worktree != "" {
		back, err := filepath.Rel(path.Join(t.Host.GitDir, clone.Dir), path.Join(t.Host.Worktree, clone.Worktree))
		if err != nil {
			return err
		}
		config[gitmsg.WorktreeKey] = back
	}
	return t.replace(t.host.Own, clone.Dir+"/config", config.Render())
}

// fillClone gives a repository that createClone has made the clone's branches, tags and
// HEAD, and an index that matches. It reports whether it filled the repository.
func (t *transfer) fillClone(w *sandboxRepo) (bool, error) {
	if t.known["HEAD"] != t.unfilledHead() {
		return false, nil
	}
	refs := maps.Clone(w.refs)
	maps.DeleteFunc(refs, func(name, id string) bool {
		kind, _, _ := strings.Cut(strings.TrimPrefix(name, "refs/"), "/")
		return !gitmsg.IsID(id) || !slices.Contains([]string{"heads", "tags", "remotes"}, kind)
	})
	packed, _ := refs.Pack()
	branch, head := w.refs.Resolve("HEAD")
	switch {
	case strings.HasPrefix(branch, "refs/heads/") && refs[branch] == head:
		refs["HEAD"] = "ref: " + branch
	case head != "":
		refs["HEAD"] = head
	default:
		return false, errors.New("its HEAD names no branch and no commit")
	}
	ids := slices.DeleteFunc(slices.Collect(maps.Values(refs)), func(id string) bool { return !gitmsg.IsID(id) })
	var err error
	if shallow := strings.Join(w.idsIn("shallow"), "\n") + "\n"; shallow != "\n" {
		err = errors.Join(os.WriteFile(t.scratch+"/shallow", []byte(shallow), 0o644), t.replace(t.host.Common, "shallow", shallow))
	}
	if err == nil {
		err = t.copyObjects(revisions(ids, nil), harmlessFlaws)
	}
	if err == nil && head != "" {
		if err = t.run(t.git(t.hostObjects(), "", "read-tree", head)); err == nil {
			err = t.install(t.scratch+"/index", t.host.Own, "index")
		}
	}
	if err == nil {
		err = t.replace(t.host.Common, packedRefs, packed)
	}
	if err == nil {
		err = t.replace(t.host.Own, "HEAD", refs["HEAD"]+"\n")
	}
	maps.Copy(t.known, refs)
	return err == nil, err
}
