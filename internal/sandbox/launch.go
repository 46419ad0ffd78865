package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/host"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"github.com/cordon/cordon/internal/sandbox/stopwatch"
)

// launchTimeout bounds a launch's waits. It cannot interrupt a system call, such as an
// open on a filesystem that hangs.
const launchTimeout = 2 * time.Minute

// parts are what a running sandbox consists of. A launch or an adoption fills them in
// as far as it gets, and undoSteps undoes those that are there.
type parts struct {
	record.Launched
	instance backend.Instance
	network  network.Network
	// connected says that the network has counters to be read.
	connected bool
	broker    *caller.Socket
	image     *image.Lease
	git       *git.Dirs
	// hasOverlay says that a change set may have been made for the workspace.
	hasOverlay bool
	// earlier is set while the guard may take over other sandboxes' held files.
	earlier atomic.Pointer[changes.Earlier]
	files   backend.Files
	// releaseDescriptors gives the sandbox's descriptors back to its owner's quota.
	releaseDescriptors func()
}

// launch is one attempt to build a sandbox, under one version of the operator's config.
type launch struct {
	*Sandbox
	ctx     context.Context
	cfg     *config.Config
	request plan.Request
	origin  Origin
	// timeout ends ctx.
	timeout *time.Timer
	watch   *stopwatch.Stopwatch
}

// inputs are what a launch has opened and read with the caller's rights.
type inputs struct {
	grants plan.Grants
	routes.Opened
}

// launch builds the sandbox. secrets are those that were inline in its routes.
func (s *Sandbox) launch(cfg *config.Config, secrets []route.Secret, origin Origin) error {
	ctx, cancel := context.WithCancelCause(s.life)
	defer cancel(nil)
	l := &launch{Sandbox: s, ctx: ctx, cfg: cfg, origin: origin, request: s.requestBy(s.owner, cfg), watch: stopwatch.Start(s.log)}
	l.timeout = time.AfterFunc(launchTimeout, func() { cancel(context.DeadlineExceeded) })
	defer l.timeout.Stop()
	defer l.watch.Log("the steps of a launch")

	release, err := l.reserve()
	if err != nil {
		return err
	}
	defer release()
	in, err := l.openInputs(secrets)
	if err != nil {
		return err
	}
	defer in.grants.Close()
	// The instance takes longest to get going, so it starts before what it will need.
	account, hostPath, err := l.startInstance(in.grants)
	if err != nil {
		return err
	}
	root, err := l.planRoot(in, account, hostPath)
	if err != nil {
		return err
	}
	defer root.Close()
	finishTakeover := l.offerEarlier(&root.Guard)
	err = l.build(root, in.Routes)
	if finishTakeover(); err != nil {
		return err
	}
	return l.commit(in.Routes)
}

// endStep times a step, and returns its error, or else the cause of the launch's cancellation, or nil.
func (l *launch) endStep(step string, err error) error {
	l.watch.Lap(step)
	if err == nil {
		err = fault.At("launch", step)
	}
	if err == nil {
		err = context.Cause(l.ctx)
	}
	if err = host.ClassifyTotal(err); err == nil || errdefs.ReasonOf(err) != "" {
		return err
	}
	return fmt.Errorf("%s: %w", step, err)
}

// reserve saves the request in the keeper before anything is built, and charges the owner's
// quotas. release gives back the descriptors that are needed only during the launch.
func (l *launch) reserve() (release func(), err error) {
	if l.Earlier = l.origin.Record.Counters; l.origin.previous != nil {
		record.ClearRun(l.bucket)
	}
	l.saveRequest()
	l.mu.Lock()
	l.saveStatus() // It has admit's notices already.
	l.mu.Unlock()
	l.bucket.Sync()
	if l.releaseDescriptors, err = l.manager.TakeDescriptors(l.owner.UID, quota.SandboxDescriptors(&l.spec)); err == nil {
		// With this spec counted too, so that launches cannot all pass at once.
		err = l.checkStored()
	}
	if err == nil {
		err = l.claimDisk()
	}
	if err := l.endStep("keep the request", err); err != nil {
		return nil, err
	}
	return l.manager.TakeDescriptors(l.owner.UID, quota.LaunchDescriptors(&l.spec))
}

// openInputs is the only place where a launch resolves the spec's host paths.
func (l *launch) openInputs(secrets []route.Secret) (in inputs, err error) {
	defer clear(secrets)
	defer func() {
		if err != nil {
			in.grants.Close()
		}
	}()
	in.grants, l.broker, err = l.request.OpenPaths()
	if err := l.endStep("open the caller's paths", err); err != nil {
		return in, err
	}
	in.Opened, err = l.routes().Read(l.cfg, l.request, secrets)
	return in, l.endStep("read the routes' files", err)
}

// startInstance chooses the workload's user and the workspace's place, and starts the instance.
// hostPath is the workspace's target if it is shown at its host path, and otherwise empty.
func (l *launch) startInstance(grants plan.Grants) (account backend.Account, hostPath string, err error) {
	account = l.request.Account(grants)
	hostPath = l.request.PlaceWorkspace(grants, &account, func(target string) error {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.spec.MoveWorkspace(target)
	})
	l.mu.Lock()
	err = l.request.PlaceVolumes(&account)
	l.mu.Unlock()
	if err != nil {
		return account, "", err
	}
	if hostPath != "" || len(l.spec.Volumes) > 0 {
		l.saveRequest()
	}
	l.setAccount(account)
	return account, hostPath, l.endStep("start init", l.instance.Start(l.forBackend(l.cfg), account))
}

// planRoot prepares the image, the detached mounts, the volumes, the guard's config and the git directories.
func (l *launch) planRoot(in inputs, account backend.Account, hostPath string) (_ *backend.Plan, err error) {
	root := &backend.Plan{Account: account, Workspace: hostPath}
	defer func() {
		if err != nil {
			root.Close()
		}
	}()
	root.Layers, err = l.prepareImage(in.grants)
	if err := l.endStep("prepare the image", err); err != nil {
		return nil, err
	}
	root.ImageDir = l.ImageDir
	if disk := l.Disk(); disk != nil {
		if err = disk.SetImage(l.spec.Image, l.Image); l.image != nil {
			l.image.Release() // The disk holds it now.
		}
		if l.image = nil; err == nil {
			err = disk.AddTo(root, kept.Launch{Spec: &l.spec, Siblings: l.origin.Siblings, Trees: l.instance, Notice: l.noticef})
		}
		if err := l.endStep("open the disk", err); err != nil {
			return nil, err
		}
	}
	guard := l.request.Guard(in.grants, in.SecretFiles)
	if err := errors.Join(guard.HideOptional(), guard.CheckHidden()); err != nil {
		return nil, err
	}
	l.Hidden, root.Journal = guard.Hidden, l.request.OpenJournal()
	l.Trees, err = identify(in.grants.Directories(), guard)
	if err := l.endStep("find the hidden files", err); err != nil {
		return nil, err
	}

	l.Hold = slices.Concat(l.cfg.Guard.Hold, l.spec.Hold)
	if err := l.endStep("prepare the mounts", l.request.AddMounts(root, in.grants, l.treeOf)); err != nil {
		return nil, err
	}
	if err := l.endStep("open the volumes", l.volumes().AddMounts(root, l.instance)); err != nil {
		return nil, err
	}

	added, err := l.prepareGit(in, root)
	root.Account.HomeFiles, l.Env = added.HomeFiles, added.Env
	if err == nil {
		err = in.PlaceLogins(root, &l.spec, in.grants, l.canRead)
	}
	if err == nil {
		err = l.volumes().MakeMountPoints(root)
	}
	l.Hold, guard.GitDirs = append(l.Hold, added.Obeyed...), added.GitDirs
	guard.Hold(l.Hold)
	l.PlanTime = plan.FileTime()
	root.Guard, root.Time = guard.Config, l.PlanTime
	return root, l.endStep("prepare the git directory", err)
}

// treeOf returns the detached mount of a grant, which for a copy-on-write workspace is an overlay.
func (l *launch) treeOf(g plan.Grant) (*os.File, error) {
	tree, err := l.instance.GrantTree(g.File, g.Grant)
	if err != nil || !g.IsWorkspace() || !l.spec.Workspace.CopyOnWrite {
		return tree, err
	}
	defer tree.Close()
	l.hasOverlay = true
	return l.manager.Changes.NewOverlay(l.ctx, l.forChanges(l.cfg, g.PatternsIn(l.Hold), 0), changes.Overlay{
		Path: g.Source, Source: g.File, Lower: tree, MapUpper: l.instance.UpperLayerMapper(), SurveyCgroup: l.instance.HelperPlacement, Life: l.life,
		Masking: changes.Masking{Wanted: l.spec.OutOfGuardsReach(), RefuseTwins: l.spec.Isolation == spec.GVisor, Target: g.Target, Hidden: l.Hidden, Redact: l.redact},
	})
}

// build has the instance carry out the plan, and meanwhile builds the network, writes the disk
// record, applies the limits and pins the host's commits.
func (l *launch) build(root *backend.Plan, routes []route.Route) (err error) {
	l.StandIns = l.cfg.Network.StandInRange
	cfg := l.egressConfig(l.cfg, routes)
	if err := l.origin.memory.AddTo(root, &cfg); err != nil {
		return err
	}
	if cfg.Broker != nil {
		if root.Broker, cfg.Broker.Listener, err = network.NewBrokerListener(); err != nil {
			return fmt.Errorf("make the broker's socket: %w", err)
		}
	}
	built := make(chan error, 1)
	go func() {
		var err error
		l.network, err = l.manager.networks.New(cfg)
		built <- err
	}()
	err = l.endStep("configure init", l.instance.Configure(root))
	if err == nil {
		// The disk record must exist before a command can run.
		err = l.endStep("write the record", l.manager.host.Records.Write(l.diskRecord()))
	}
	if networkErr := <-built; err == nil {
		err = l.endStep("build the network", l.connect(networkErr))
	}
	if err == nil {
		err = l.endStep("limit the commands", l.instance.Limit())
	}
	if err == nil {
		notices, pinErr := l.git.Pin(l.ctx)
		l.notice(notices...)
		err = l.endStep("pin the host's commits", pinErr)
	}
	if err == nil {
		err = l.endStep("set up init", l.instance.Ready(l.ctx))
	}
	return err
}

// connect puts the instance behind the network, unless that could not be built.
func (l *launch) connect(buildErr error) error {
	if buildErr != nil {
		return buildErr
	}
	if err := l.instance.Connect(l.network); err != nil {
		return err
	}
	l.connected, l.NetnsCookie = true, l.network.Cookie()
	l.manager.namespaces.Add(l.NetnsCookie)
	return nil
}

// commit hands the sandbox to the keeper. Once record.Launches is saved, the sandbox outlives the supervisor.
func (l *launch) commit(routes []route.Route) (err error) {
	if l.broker != nil {
		err = l.bucket.Put(record.SocketEntry, nil, l.broker.Dir())
	}
	if err = errors.Join(err, l.network.Keep(), l.instance.Save()); err == nil {
		err = l.network.Certify()
	}
	if err == nil {
		err = l.secretVariables.Load(l.routes())
	}
	if err == nil {
		err = l.origin.memory.ResumeCommands(l.ctx, l.commands, l.instance, l.Account, func() command.Lease { return l.leaseAdopted(l.instance) })
	}
	if err == nil {
		err = l.writeKept(routes)
	}
	if err == nil {
		err = record.Launches.Save(l.bucket, l.Launched)
	}
	l.bucket.Sync()
	// Not before the launch outlives the supervisor, since one that fails must leave the checkpoint.
	if err = l.endStep("hand it to the keeper", err); err == nil {
		err = l.Disk().SettleMemory(false)
	}
	if err != nil {
		// A successor must see a launch that failed, as its caller does.
		record.Launches.Delete(l.bucket)
	}
	return err
}

// setAccount records who the workload is.
func (s *Sandbox) setAccount(account backend.Account) {
	s.Account = account
	s.mu.Lock()
	defer s.mu.Unlock()
	s.runAs = &spec.User{UID: uint32(account.UID), GID: new(uint32(account.Groups[0].GID))} //nolint:gosec // The ids were uint32s originally.
}

// requestBy returns the sandbox's spec as a request whose paths are opened with who's rights.
func (s *Sandbox) requestBy(who caller.Identity, cfg *config.Config) plan.Request {
	return plan.Request{Owner: who, Spec: &s.spec, SharedRoots: cfg.SharedRoots, Notice: s.noticef}
}

// forBackend describes the sandbox to its instance.
func (s *Sandbox) forBackend(cfg *config.Config) backend.Sandbox {
	return backend.Sandbox{
		Owner: s.manager.host.CgroupOwner(s.owner.UID), Spec: &s.spec, Bucket: s.bucket, Log: s.log, Notice: s.noticef,
		HeldTree: func(n int) (*os.File, error) { return s.heldTree(cfg, n) }, Redact: s.redact,
		EarlierSet: func(n int) (*os.File, error) { return s.earlier.Load().Open(n) },
	}
}
