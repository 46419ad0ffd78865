package backend

import (
	"os"
	"sync"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
)

// RootMap shows root's files as WorkloadID's. The zero value is ready.
type RootMap struct {
	mu     sync.Mutex
	userns *os.File
}

// Apply id-maps a detached mount.
func (r *RootMap) Apply(mount *os.File) error {
	userns, err := r.namespace()
	if err != nil {
		return err
	}
	return detached.MapIDs(mount, userns)
}

func (r *RootMap) namespace() (_ *os.File, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.userns == nil {
		r.userns, err = idmap.RootAs(account.WorkloadID)
	}
	return r.userns, err
}

// Close follows the last Apply.
func (r *RootMap) Close() {
	_ = r.userns.Close() // It may be nil.
}
