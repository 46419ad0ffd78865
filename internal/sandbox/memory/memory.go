// Package memory stores a sandbox's running processes beside a disk or a snapshot, and gives them to a
// later launch. It runs in the supervisor, as root, and never reads the kernel's image.
//
//	DIR/memory/record.json   the commands with their output, and what the programs know of the network
//	DIR/memory/image/        what gVisor has written
//	DIR/memory/program       the guest's executable, a hard link to TOP/programs/DIGEST
//	TOP/memory.key           seals the key of each record's certificate authority
package memory

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// version covers the record and the directory's layout.
const version = 1

const (
	dirName = "memory"
	// pendingName is the directory's name until the files that go with it are safe.
	pendingName = "memory.new"
	recordName  = "record.json"
	imageName   = "image"
	programName = "program"
)

// record is all of a checkpoint that the supervisor itself has written. It has no secret.
type record struct {
	Version int `json:"version"`
	// Needs and Program are those of backend.Checkpoint.
	Needs   json.RawMessage   `json:"needs"`
	Program string            `json:"program"`
	Network egress.Remembered `json:"network"`
	// SealedKey is Network.Key under the store's key.
	SealedKey []byte `json:"sealed_key,omitempty"`
	// Placeholders are by the names of their secrets.
	Placeholders map[string]placeholders `json:"placeholders,omitempty"`
	Commands     command.Carried         `json:"commands"`
}

type placeholders struct {
	Access  string `json:"access"`
	Refresh string `json:"refresh,omitempty"`
}

// Saved is a checkpoint that a launch goes on from. Its methods do nothing if it is nil.
type Saved struct {
	record
	dir string
	// offer says how to do without it.
	offer advice.Message
}

// Load returns the checkpoint in a directory, or nil if that has none. It gives sp the checkpoint's
// kernel and placeholders, unless sp has its own. offer says how to launch from the files alone.
func (s *Store) Load(parent string, sp *spec.Spec, offer advice.Message) (*Saved, error) {
	saved := &Saved{dir: filepath.Join(parent, dirName), offer: offer}
	text, err := os.ReadFile(filepath.Join(saved.dir, recordName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // As documented.
	}
	if err == nil {
		err = json.Unmarshal(text, &saved.record)
	}
	if sp.Isolation = cmp.Or(sp.Isolation, spec.GVisor); sp.Isolation != spec.GVisor {
		err = errors.New("only gVisor can run its processes")
	}
	if err == nil && saved.Version != version {
		err = fmt.Errorf("it has version %d, and this supervisor knows only %d", saved.Version, version)
	}
	if err == nil && saved.SealedKey != nil {
		saved.Network.Key, err = s.unseal(saved.SealedKey)
	}
	if err != nil {
		return nil, saved.refuse(err)
	}
	sp.Secrets = slices.Clone(sp.Secrets)
	for i := range sp.Secrets {
		secret := &sp.Secrets[i]
		known := saved.Placeholders[cmp.Or(secret.Name, secret.Variable)]
		if secret.Placeholder = cmp.Or(secret.Placeholder, known.Access); secret.Login != nil {
			secret.Login = new(*secret.Login)
			secret.Login.RefreshPlaceholder = cmp.Or(secret.Login.RefreshPlaceholder, known.Refresh)
		}
	}
	return saved, nil
}

func (s *Saved) refuse(why error) error {
	return errdefs.New(errdefs.MemoryUnusable, "", "the saved memory cannot be used: %s; to go on with the files alone, use %w", why.Error(), s.offer)
}

// Explain adds the offer of the files alone to a launch's error, if the checkpoint is its cause.
func (s *Saved) Explain(err error) error {
	if s != nil && errdefs.ReasonOf(err) == errdefs.MemoryUnusable {
		return s.refuse(err)
	}
	return err
}

// AddTo gives the checkpoint to a launch's plan and to its network.
func (s *Saved) AddTo(plan *backend.Plan, network *egress.Config) (err error) {
	if s == nil {
		return nil
	}
	if network.Remembered = s.Network; network.StandIns.IsValid() && network.StandIns != s.Network.StandIns {
		return errdefs.New(errdefs.MemoryUnusable, "", "its programs know stand-in addresses in %s, and the operator has changed that range", s.Network.StandIns)
	}
	plan.Memory = &backend.Memory{Checkpoint: backend.Checkpoint{Needs: s.Needs, Digest: s.Program}}
	if plan.Memory.Dir, err = detached.TreeAt(filepath.Join(s.dir, imageName), false); err == nil {
		plan.Memory.Program, err = os.Open(filepath.Join(s.dir, programName))
	}
	if err != nil {
		return errdefs.New(errdefs.MemoryUnusable, "", "%w", err)
	}
	return nil
}

// ResumeCommands lists the checkpoint's commands in the table of a sandbox whose instance is ready.
func (s *Saved) ResumeCommands(ctx context.Context, table *command.Table, instance backend.Instance, user backend.Account, lease func() command.Lease) error {
	resumable, ok := instance.(command.Resumable)
	if s == nil || !ok {
		return nil
	}
	return table.GoOn(ctx, s.Commands, resumable, stdio.Owner{UID: user.UID, GID: user.User().GID}, lease)
}
