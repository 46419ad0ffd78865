package git

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// maxOpenRequests bounds the paths that the helper may ask for in one launch.
const maxOpenRequests = 8 * gitmsg.MaxCovers

// openedDir is a host directory that was opened with the owner's rights.
type openedDir struct {
	hostPath
	file *os.File
}

// serveOpen answers the helper's request for a host path. Such a path has no more
// authority than one in the launch request.
func (p *planner) serveOpen(request gitmsg.Open, send reexec.Send) error {
	if p.requests++; p.requests > maxOpenRequests || !gitmsg.IsHostPath(request.Path) {
		return fmt.Errorf("%w: a request for %.80q", ipc.ErrProtocol, request.Path)
	}
	if request.Read {
		return send(p.readFile(request.Path))
	}
	tree, err := p.openDir(request.Path)
	if err != nil {
		return send(refusal(err))
	}
	defer tree.Close()
	var files ipc.Files
	handle := len(p.opened) - 1
	answer := gitmsg.Opened{Path: p.opened[handle].Resolved, Dir: files.Add(tree), Handle: handle}
	return send(answer, files...)
}

func refusal(err error) gitmsg.Opened {
	return gitmsg.Opened{Error: err.Error(), Missing: gitmsg.IsAbsent(err), Unshared: errors.Is(err, caller.ErrForbidden)}
}

// readFile reads a file of git settings. The helper decides what of it the sandbox may see.
func (p *planner) readFile(name string) (answer gitmsg.Opened) {
	sharedRoots := p.SharedRoots
	if name == gitconfig.SystemFile {
		// A sandbox can read that file in any case.
		sharedRoots = nil
	}
	if err := p.Owner.WithOpener(sharedRoots, func(opener *caller.Opener) (err error) {
		answer.Content, answer.Path, err = opener.ReadFile(name, gitmsg.MaxFileBytes)
		return err
	}); err != nil {
		return refusal(err)
	}
	return answer
}

// openDir appends a host directory to p.opened, and returns a read-only mount of it.
// Where a workload may have written, it follows no link.
func (p *planner) openDir(name string) (tree *os.File, err error) {
	dir := openedDir{hostPath: hostPath{Named: name}}
	if err := p.Owner.WithOpener(p.SharedRoots, func(opener *caller.Opener) (err error) {
		for _, root := range []string{p.realPath, p.workspace.Source} {
			if rest, ok := strings.CutPrefix(name, root+"/"); ok && root != "" {
				dir.Named = path.Join(p.workspace.Source, rest)
				dir.file, err = opener.OpenDirIn(p.workspace.File, rest)
				return err
			}
		}
		for _, g := range p.Grants {
			if g.MayBeWritten() {
				opener.Distrust(g.Info)
			}
		}
		dir.file, err = openDir(opener, name)
		return err
	}); err != nil {
		return nil, err
	}
	if dir.Resolved, err = caller.RealPath(dir.file); err == nil {
		tree, err = p.store.host.mount(dir.file, false, p.Account.UID)
	}
	if err != nil {
		return nil, errors.Join(err, dir.file.Close())
	}
	p.opened = append(p.opened, dir)
	return tree, nil
}
