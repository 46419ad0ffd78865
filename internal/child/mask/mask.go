// Package mask is the helper that finds the files in a workspace which a nested sandbox must not
// read. In other sandboxes the guard finds them as they are opened, but it is not told of opens in
// a mount namespace that the workload has made. The helper runs as the workload's user.
package mask

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/maskmsg"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(maskmsg.Role, serve) }

// maxPath is the length of the longest path that is searched.
const maxPath = 4000

type finder struct {
	supervisor *ipc.Conn
	// done has the paths that are masked or hidden.
	done map[string]bool
	// linked has the mask of each file with further hard links, by its inode.
	linked map[uint64]maskmsg.Mask
}

func serve(supervisor *ipc.Conn) error {
	var req maskmsg.Request
	files, err := supervisor.Recv(&req)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(files)
	if err := harden.Confine(harden.Confinement{User: req.User, Filter: req.Filter}); err != nil {
		return err
	}
	f := &finder{supervisor: supervisor, done: map[string]bool{}, linked: map[uint64]maskmsg.Mask{}}
	var last maskmsg.Reply
	if err := f.find(files.Get(req.Workspace), req); err != nil {
		last.Error = err.Error()
	}
	return supervisor.Send(last)
}

func (f *finder) find(workspace *os.File, req maskmsg.Request) error {
	top, err := os.OpenRoot("/proc/self/fd/" + strconv.Itoa(int(workspace.Fd())))
	if err != nil {
		return err
	}
	defer top.Close()
	for _, name := range req.Hidden {
		if err := f.hide(top, name); err != nil {
			return err
		}
	}
	// The sandbox has a git directory of its own in place of the workspace's.
	f.done[".git"] = true
	if req.RefuseTwins {
		if err := f.findTwins(workspace, top); err != nil {
			return err
		}
	}
	if err := f.walk(top, "", false, f.maskSecrets); err != nil || len(f.linked) == 0 {
		return err
	}
	return f.walk(top, "", false, f.maskLink)
}

// hide masks a hidden file, and the names under which the host's editors may later write its content.
// A directory needs no mask, since the overlay renames none of the host's.
func (f *finder) hide(top *os.Root, name string) error {
	info, err := top.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = f.keepAbsent(top, name)
	case err == nil && info.Mode().IsRegular():
		err = f.mask(name, info, "")
	default:
		f.done[name] = true
		return nil // If it cannot be covered either, the launch fails and says why.
	}
	if err != nil {
		return err
	}
	dir, base := path.Split(name)
	drafts := []string{"#" + base + "#"}
	for _, ending := range []string{"~", ".tmp", ".new", ".bak", ".orig", ".save", "___jb_tmp___", "___jb_old___"} {
		drafts = append(drafts, base+ending)
	}
	for _, ending := range []string{".swp", ".swo", ".kate-swp"} {
		drafts = append(drafts, "."+strings.TrimPrefix(base, ".")+ending)
	}
	for _, draft := range drafts {
		if err := f.keepAbsent(top, dir+draft); err != nil {
			return err
		}
	}
	return nil
}

// keepAbsent masks the first part of a path that does not exist, if any, in case the host makes it.
func (f *finder) keepAbsent(top *os.Root, name string) error {
	walked := ""
	for part := range strings.SplitSeq(name, "/") {
		walked = path.Join(walked, part)
		info, err := top.Lstat(walked)
		if errors.Is(err, fs.ErrNotExist) && !f.done[walked] {
			return f.maskAsAbsent(walked)
		}
		if err != nil || !info.IsDir() {
			break
		}
	}
	return nil
}

func (f *finder) mask(name string, info fs.FileInfo, text string) error {
	mask := maskmsg.Mask{Path: []byte(name), Text: []byte(text), Mode: uint32(info.Mode().Perm())}
	if stat := info.Sys().(*syscall.Stat_t); stat.Nlink > 1 {
		f.linked[stat.Ino] = mask
	}
	f.done[name] = true
	return f.supervisor.Send(maskmsg.Reply{Mask: &mask})
}

// file is a regular file that walk has found.
type file struct {
	dir        *os.Root
	name, path string
	// inGit says that it is in a git directory, or anywhere in the logs or hooks of one.
	inGit bool
}

// walk visits the regular files beneath dir, whose path is prefix.
func (f *finder) walk(dir *os.Root, prefix string, inLogsOrHooks bool, visit func(file) error) error {
	entries, err := fs.ReadDir(dir.FS(), ".")
	if err != nil {
		return err
	}
	has := func(name string) bool {
		return slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == name })
	}
	isGitDir := obeyed.Fold(path.Base(prefix)) == ".git" || has("objects") && has("refs") || has("commondir")
	for _, entry := range entries {
		name := entry.Name()
		switch {
		case f.done[prefix+name] || len(prefix+name) > maxPath:
		case entry.Type().IsRegular():
			inGit := inLogsOrHooks || isGitDir && (name == "config" || name == "config.worktree" || name == "FETCH_HEAD")
			err = visit(file{dir, name, prefix + name, inGit})
		case entry.IsDir():
			var inner *os.Root
			if inner, err = dir.OpenRoot(name); err == nil {
				err = f.walk(inner, prefix+name+"/", inLogsOrHooks || isGitDir && (name == "logs" || name == "hooks"), visit)
				_ = inner.Close()
			}
		}
		if errors.Is(err, fs.ErrPermission) {
			err = f.maskUnreadable(dir, name, prefix+name)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// maskUnreadable leaves out what could not be searched, if the workload owns it and so could change its mode.
func (f *finder) maskUnreadable(dir *os.Root, name, path string) error {
	info, err := dir.Lstat(name)
	if err != nil || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return err
	}
	return f.maskAsAbsent(path)
}

func (f *finder) maskAsAbsent(name string) error {
	f.done[name] = true
	return f.supervisor.Send(maskmsg.Reply{Mask: &maskmsg.Mask{Path: []byte(name), Absent: true}})
}

// maskSecrets masks a file that holds a remote's login or a secret of the supervisor's.
func (f *finder) maskSecrets(at file) error {
	mayHoldKey := at.path == at.name && guardmsg.MayHoldKey(at.name)
	if !mayHoldKey && !at.inGit {
		return nil
	}
	text, info, err := read(at)
	if err != nil {
		return err
	}
	isConfig := at.name == "config" || at.name == "config.worktree"
	var redacted string
	switch {
	case text == "", len(text) > guardmsg.MaxText && !mayHoldKey && !isConfig:
		return nil // Git needs all of a large log or hook.
	case len(text) > guardmsg.MaxText:
	case mayHoldKey:
		redacted, err = f.redactKeys(text)
	case isConfig:
		redacted = redact.GitConfig(text)
	default:
		redacted = redact.URLs(text)
	}
	if err != nil || redacted == text {
		return err
	}
	return f.mask(at.path, info, redacted)
}

// read returns up to one byte more of a file than guardmsg.MaxText.
func read(at file) (string, fs.FileInfo, error) {
	opened, err := at.dir.OpenFile(at.name, os.O_RDONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return "", nil, err
	}
	defer opened.Close()
	info, err := opened.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return "", nil, err
	}
	text, err := io.ReadAll(io.LimitReader(opened, guardmsg.MaxText+1))
	return string(text), info, err
}

func (f *finder) redactKeys(text string) (string, error) {
	if err := f.supervisor.Send(maskmsg.Reply{Redact: []byte(text)}); err != nil {
		return "", err
	}
	var answer maskmsg.Redacted
	_, err := f.supervisor.Recv(&answer)
	return string(answer.Text), err
}

// maskLink masks another name of a masked file.
func (f *finder) maskLink(at file) error {
	info, err := at.dir.Lstat(at.name)
	if err != nil {
		return err
	}
	if mask, ok := f.linked[info.Sys().(*syscall.Stat_t).Ino]; ok {
		return f.mask(at.path, info, string(mask.Text))
	}
	return nil
}
