package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/process/fault"
)

// A spare is the slow part of a launch, done ahead: init in its cgroup and its
// namespaces, with most of a root, and a network that allows nothing. It knows
// nothing of any caller, and serves one sandbox at most.
//
// The keeper has no part of it. If the supervisor dies, init exits, and the next
// supervisor removes the cgroup.
type spare struct {
	// id names the cgroup, and so becomes the sandbox's.
	id   string
	kind spareKind
	// Each of these is nil once a launch has taken it over.
	cgroup  *cgroup.Unclaimed
	init    *initproc.Init
	network *egress.Spare
}

// spareKind is all that a spare depends on.
type spareKind struct {
	shape egress.Shape
	// sources is from rootfs.Host.
	sources string
}

func (m *Manager) newSpare(ctx context.Context, kind spareKind) (*spare, error) {
	s := &spare{id: newID(), kind: kind}
	for _, step := range []step{
		{"create init's cgroup", func() (err error) { s.cgroup, err = m.cgroups.NewUnclaimed(s.id); return err }},
		{"start init", func() (err error) { s.init, err = startInit(s.cgroup.InitPlacement); return err }},
		{"build the network", func() (err error) { s.network, err = m.networkAround(s.init, kind.shape); return err }},
		{"build the root", func() error { return s.init.Prepare(ctx, hostname, egress.ResolverAddr) }},
	} {
		err := fault.At("spare", step.name)
		if err == nil {
			err = step.do()
		}
		if err != nil {
			return nil, errors.Join(fmt.Errorf("%s: %w", step.name, err), s.remove(context.WithoutCancel(ctx)))
		}
	}
	return s, nil
}

func startInit(place func() (cgroup.Placement, error)) (*initproc.Init, error) {
	placement, err := place()
	if err != nil {
		return nil, err
	}
	defer placement.Close()
	return initproc.Start(placement.Dir, placement.Tasks)
}

func (m *Manager) networkAround(init *initproc.Init, shape egress.Shape) (*egress.Spare, error) {
	namespace, err := os.Open(init.Proc("ns/net"))
	if err != nil {
		return nil, err
	}
	return m.networks.NewSpare(shape, namespace)
}

// remove releases what no launch has taken over. It can be repeated.
func (s *spare) remove(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, undoTimeout)
	defer cancel()
	var errs [3]error
	if s.init != nil {
		errs[0] = s.init.Stop()
	}
	if s.network != nil {
		errs[1] = s.network.Close()
	}
	if s.cgroup != nil {
		errs[2] = s.cgroup.Destroy(ctx)
	}
	return errors.Join(errs[:]...)
}
