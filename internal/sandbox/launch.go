package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/process/ipc"
)

// parts are what a running sandbox consists of.
type parts struct {
	root rootplan.Plan
	// planTime is a fileTime later than that of an image's files, and no later than a command's.
	planTime int64
	// mounts is the mount table as init built it.
	mounts  []procfs.Mount
	cgroup  *cgroup.Sandbox
	init    *initproc.Init
	network *egress.Network
	// standIns is the range as it was at the launch.
	standIns netip.Prefix
	// cookie is that of its network namespace.
	cookie uint64
	// inheritedFilters is Manager.ownFilters of the supervisor that started init.
	inheritedFilters uint64
	git              gitParts
	cow              cowParts
	image            imageParts
	files            fileParts
	guard            guardParts
	// secrets are the routes' inline ones, until the launch has read them.
	secrets []route.Secret
}

// builder carries what one step of a launch leaves for a later one.
type builder struct {
	*Sandbox
	ctx  context.Context
	cfg  *config.Config
	undo *undoStack
	// timeout ends ctx.
	timeout *time.Timer

	// spare is empty if the pool had none.
	spare *spare

	grants  []openGrant
	broker  *caller.Socket
	routes  []route.Route
	planned []plannedMount
	// secretFiles are the real paths of the routes' files, and guardConfig what init's guard is told.
	secretFiles []string
	guardConfig guardmsg.Config
	// forInit are the descriptors that init's set-up names. brokerFD names the broker's listener.
	forInit  ipc.Files
	brokerFD ipc.FD
	// awaitNetwork joins the goroutine that builds the outer network.
	awaitNetwork func() (*egress.Network, error)
	// commandsAdopted is for an adoption, whose steps use a builder too.
	commandsAdopted bool
}

type step struct {
	name string
	do   func() error
}

// steps are a launch. Each registers its own undo.
func (b *builder) steps() []step {
	return []step{
		{"keep the request", b.keepRequest},
		{"open the caller's paths", b.openPaths},
		{"read the routes' files", b.readRoutes},
		{"choose the workload's user", b.chooseUser},
		{"place the workspace", b.placeWorkspace},
		{"create the cgroups", b.createCgroups},
		{"prepare the image", b.prepareImage},
		// Init takes longest to get going, so it starts before what it will need.
		{"start init", b.startInit},
		{"prepare the mounts", b.planPlaces},
		{"find the hidden files", b.planTrees},
		{"prepare the git directory", b.planGit},
		{"close the mounts to other ids", b.fenceMounts},
		{"plan the root", b.finishPlan},
		{"match init to the plan", b.replaceUnfitInit},
		{"start on the network", b.startNetwork},
		{"configure init", b.configureInit},
		// These run while init is at work.
		{"write the record", b.writeRecord},
		{"build the network", b.attachNetwork},
		{"limit the commands", b.limitCommands},
		{"pin the host's commits", b.pinGit},
		{"set up init", b.awaitInit},
		{"check the mounts", b.checkMounts},
		{"check the user namespace", b.checkRoot},
		{"hand it to the keeper", b.commit},
		{"serve the network", func() error { b.network.Serve(); return nil }},
	}
}

func (s *Sandbox) launch(cfg *config.Config, ahead *spare, undo *undoStack) error {
	ctx, cancel := context.WithCancelCause(s.life)
	defer cancel(nil)
	b := &builder{Sandbox: s, ctx: ctx, cfg: cfg, undo: undo, spare: cmp.Or(ahead, &spare{})}
	if ahead != nil {
		undo.push("remove the unused spare parts", ahead.remove)
	}
	b.timeout = time.AfterFunc(launchTimeout, func() { cancel(context.DeadlineExceeded) })
	defer b.timeout.Stop()
	defer func() {
		ipc.CloseAll(b.forInit)
		for _, m := range b.planned {
			_ = m.tree.Close()
		}
		for _, g := range b.grants {
			_ = g.source.Close()
		}
	}()
	release, err := b.takeDescriptors()
	if err != nil {
		return err
	}
	defer release()
	watch := s.startStopwatch()
	defer watch.log("the steps of a launch")
	for _, step := range b.steps() {
		err := context.Cause(ctx)
		if err == nil {
			err = fault.At("launch", step.name)
		}
		if err == nil {
			err = step.do()
		}
		watch.lap(step.name)
		if errdefs.ReasonOf(err) != "" {
			return err
		}
		if err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return nil
}

func (b *builder) createCgroups() (err error) {
	unclaimed := b.spare.cgroup
	if b.spare.cgroup = nil; unclaimed == nil {
		if unclaimed, err = b.manager.cgroups.NewUnclaimed(b.id); err != nil {
			return err
		}
	}
	b.cgroup = unclaimed.Claim(b.manager.cgroupOwner(b.owner.UID), b.root.Account.UID)
	b.undo.push("empty the cgroups", b.cgroup.Kill)
	return nil
}

func (b *builder) limitCommands() error {
	if err := b.cgroup.Limit(cgroup.Limits(b.spec.Limits)); err != nil {
		return classifyTotal(err)
	}
	b.commands.leaves.prime(b.cgroup)
	return nil
}

func (b *builder) startInit() (err error) {
	b.inheritedFilters = b.manager.ownFilters
	if b.init, b.spare.init = b.spare.init, nil; b.init == nil {
		if b.init, err = startInit(b.cgroup.InitPlacement); err != nil {
			return err
		}
	}
	b.undo.push("stop init", func(context.Context) error { return b.init.Stop() })
	return nil
}

// replaceUnfitInit is for the rare plan that turns out not to fit the spare's root.
func (b *builder) replaceUnfitInit() error {
	if b.spare.network == nil || b.root.FitsBase() {
		return nil
	}
	err := errors.Join(b.init.Stop(), b.spare.network.Close())
	if b.spare.network = nil; err != nil {
		return err
	}
	fresh, err := startInit(b.cgroup.InitPlacement)
	if err == nil {
		b.init = fresh
	}
	return err
}

// egressConfig serves a launch and an adoption. Its Broker has no Listener.
func (b *builder) egressConfig() egress.Config {
	n, groups := b.spec.Network, b.cgroup
	cfg := egress.Config{
		Operator: b.cfg.Network.Operator(b.owner.UID, b.owner.GIDs()), Request: n.Request,
		Ask: n.Ask, AskTimeout: n.AskTimeout,
		MaxSendBytes: n.MaxSendBytes, MaxSendBytesPerHost: n.MaxSendBytesPerHost,
		StandIns: b.standIns, Proxy: b.cfg.Network.Proxy,
		User: identityOf(b.root.Account), Filter: b.manager.filters.gateway,
		Cgroup: func() (cgroup.Placement, error) {
			return groups.GatewayPlacement(cgroup.Limits{MemoryBytes: gatewayMemory, Pids: gatewayPids})
		},
		Workshop: b.manager.networks, Bucket: b.bucket.Sub(networkBucket),
		Record: b.events.Record, Log: b.manager.log.With("sandbox", b.id),
	}
	cfg.Routes, cfg.User.RealUID = b.takeRoutes(), b.gatewayRealUID()
	if b.spec.HasBroker() {
		cfg.Broker = &egress.Broker{Upstream: b.spec.Broker}
		if b.broker != nil {
			cfg.Broker.DialUnix = b.broker.Dial
		}
	}
	return cfg
}

func (b *builder) startNetwork() (err error) {
	b.standIns = b.cfg.Network.StandInRange
	cfg := b.egressConfig()
	if cfg.Broker != nil {
		if cfg.Broker.Listener, err = b.brokerListener(); err != nil {
			return err
		}
	}
	b.awaitNetwork = sync.OnceValues(func() (*egress.Network, error) { return egress.New(cfg) })
	go b.awaitNetwork() //nolint:errcheck // Every later call returns the same result.
	b.undo.push("remove the network", b.removeNetwork)
	return nil
}

// The bounds of a gateway, apart from those of the sandbox that it serves.
const (
	gatewayMemory = 512 << 20
	gatewayPids   = 256
)

// brokerListener makes a socket that init will bind inside the sandbox.
func (b *builder) brokerListener() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	b.brokerFD = b.forInit.Add(os.NewFile(uintptr(fd), "broker"))
	// A second descriptor, since the network and the builder each close theirs.
	if fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return os.NewFile(uintptr(fd), "broker"), nil
}

func (b *builder) configureInit() error {
	setup := initmsg.Setup{
		Root: b.root, RealUID: InitID, BrokerListener: b.brokerFD,
		Filter: b.manager.filters.reportingInit, CommandFilter: b.manager.filters.command,
	}
	if b.image.root != nil {
		if err := b.addUserNamespace(&setup); err != nil {
			return err
		}
	}
	if err := b.addGuard(&setup); err != nil {
		return err
	}
	return b.init.Configure(setup, b.forInit)
}

func (b *builder) attachNetwork() error {
	network, err := b.awaitNetwork()
	if err != nil {
		return err
	}
	if b.spare.network != nil {
		err = network.Use(b.spare.network)
	} else if namespace, openErr := os.Open(b.init.Proc("ns/net")); openErr != nil {
		err = openErr
	} else {
		err = network.Attach(namespace)
	}
	if err != nil {
		return err
	}
	b.network = network
	b.refuseAsPeer(network.Cookie())
	return nil
}

// refuseAsPeer closes the API to connections from the sandbox's network namespace.
func (b *builder) refuseAsPeer(cookie uint64) {
	b.manager.namespaces.add(cookie)
	b.cookie = cookie
}

func (b *builder) awaitInit() error {
	err := b.init.Ready(b.ctx)
	if target, ok := errors.AsType[*rootplan.TargetError](err); ok {
		return errdefs.New(errdefs.InvalidArgument, target.Field, "%s", target.Problem)
	}
	if initproc.CannotGuard(err) {
		return cannotGuard(err)
	}
	return err
}

func (b *builder) removeNetwork(ctx context.Context) error {
	network, err := b.awaitNetwork()
	if err != nil {
		return nil //nolint:nilerr // It was never built, and the launch has said why.
	}
	if b.network != nil {
		// The last process must be gone before the counters can be called final.
		if err := b.stopProcesses(ctx); err != nil {
			return err
		}
		network.Sync(ctx)
		final, err := network.Counters()
		if err != nil {
			b.notice("the final counters could not be read: " + err.Error())
		}
		b.keepFinalCounters(final)
		b.network = nil
	}
	return network.Close()
}

// classifyLaunchError tells what this host cannot do from what went wrong this time.
func classifyLaunchError(err error) error {
	if isDiskFull(err) {
		return errdefs.New(errdefs.QuotaExceeded, "", "the disk of the supervisor's state directory is full: cannot %w", err)
	}
	for _, lacking := range []error{
		cgroup.ErrUnsupported, errors.ErrUnsupported, unix.EPERM, unix.ENODEV, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT,
	} {
		if errors.Is(err, lacking) {
			return errdefs.New(errdefs.HostUnsupported, "", "this host cannot %w; `supctl doctor` says what it needs", err)
		}
	}
	return errdefs.New(errdefs.LaunchFailed, "", "cannot %w", err)
}
