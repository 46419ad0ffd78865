package native

import (
	"context"
	"errors"
	"os"

	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/rootplan"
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
	topology egress.Topology
	// sources describes the host's mounts and files that its root is made from.
	sources string
}

func (b *Backend) newSpare(ctx context.Context, kind spareKind) (*spare, error) {
	s := &spare{id: newID(), kind: kind}
	base := rootplan.Plan{Hostname: hostname, Resolver: egress.ResolverAddr, Cgroups: b.Cgroups.Hierarchies()}
	err := fault.Run("spare", []fault.Step{
		{Name: "create init's cgroup", Do: func() (err error) { s.cgroup, err = b.Cgroups.NewUnclaimed(s.id); return err }},
		{Name: "start init", Do: func() (err error) { s.init, err = startInit(s.cgroup.InitPlacement); return err }},
		{Name: "build the network", Do: func() (err error) { s.network, err = b.networkAround(s.init, kind.topology); return err }},
		{Name: "build the root", Do: func() error { return s.init.Prepare(ctx, base) }},
	})
	if err != nil {
		return nil, errors.Join(err, s.remove(context.WithoutCancel(ctx)))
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

func (b *Backend) networkAround(init *initproc.Init, topology egress.Topology) (*egress.Spare, error) {
	namespace, err := os.Open(init.Proc("ns/net"))
	if err != nil {
		return nil, err
	}
	return b.Networks.NewSpare(topology, namespace)
}

// remove releases what no launch has taken over. It can be repeated, and accepts nil.
func (s *spare) remove(ctx context.Context) error {
	if s == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, removeTimeout)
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
