package image

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// Tree is a sandbox's root, which is to become an image of one layer.
type Tree struct {
	// Dir is a detached mount whose files have the stored ids. Any other owner is taken as root.
	Dir    *os.File
	Config Config
	// Field and Report are as in a Request.
	Field  string
	Report func(Progress)
}

// Destination is a tag in a registry, and a login there.
type Destination struct{ Reference, Username, Password string }

// Push writes a tree to a registry, and returns a reference to it by digest.
func (s *Store) Push(ctx context.Context, cfg *config.Config, owner caller.Identity, tree Tree, to Destination, place PlaceHelper) (pushed string, err error) {
	t := s.newTransfer(cfg, owner, tree.Field, tree.Report)
	if err := t.useRegistry(owner, to.Reference, to.Username, to.Password); err != nil {
		return "", err
	}
	t.action, t.job.Push = "push to "+t.job.Registry.Reference, &tree.Config
	tag, err := name.NewTag(t.job.Registry.Reference)
	if err != nil || strings.Contains(to.Reference, "@") {
		return "", t.refuse(errdefs.InvalidArgument, "name a tag, and no digest")
	}
	if err := t.useTree(tree); err != nil {
		return "", err
	}
	err = t.call(ctx, place, func(_ context.Context, reply *unpackmsg.Reply, _ reexec.Send) (bool, error) {
		if !digestPattern.MatchString(reply.Pushed) {
			return true, fmt.Errorf("%w: the image helper sent no digest", ipc.ErrProtocol)
		}
		pushed = tag.Digest(reply.Pushed).Name()
		return true, nil
	})
	return pushed, err
}
