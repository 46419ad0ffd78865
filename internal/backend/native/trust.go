package native

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/trustmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// trustTimeout bounds the helper, which reads files that a workload may have written.
const trustTimeout = 30 * time.Second

// startTrustHelper starts the helper, which then waits for its request.
func (i *instance) startTrustHelper() (*reexec.Process, error) {
	home, err := i.cgroup.HelperPlacement()
	if err != nil {
		return nil, err
	}
	defer home.Close()
	return reexec.Start(trustmsg.Role, reexec.Options{
		// The helper is too brief to need its garbage collected. Some roots in old keystores have negative serial numbers.
		Env:        []string{"GOMAXPROCS=1", "GOGC=off", "GOMEMLIMIT=64MiB", "GODEBUG=x509negativeserial=1"},
		Cloneflags: unix.CLONE_NEWPID, CgroupDir: home.Dir, CgroupTasks: home.Tasks,
		Limits: ipc.Limits{Bytes: trustmsg.MaxReplyBytes, Files: 2},
	})
}

// expectTrust starts the helper for the first Trust in the background.
func (i *instance) expectTrust() {
	started := make(chan *reexec.Process, 1)
	i.earlyTrust = started
	go func() {
		helper, _ := i.startTrustHelper() // Trust tries again.
		started <- helper
	}()
}

// takeEarlyTrust returns the helper that expectTrust has started, once, or nil. The caller holds trusting.
func (i *instance) takeEarlyTrust() (helper *reexec.Process) {
	if i.earlyTrust != nil {
		helper, i.earlyTrust = <-i.earlyTrust, nil
	}
	return helper
}

// stopEarlyTrust ends that helper if no Trust has used it.
func (i *instance) stopEarlyTrust() error {
	i.trusting.Lock()
	defer i.trusting.Unlock()
	if helper := i.takeEarlyTrust(); helper != nil {
		return helper.Stop()
	}
	return nil
}

// Trust has a helper put the authority in the sandbox's files, and makes the mounts that the helper asks for.
func (i *instance) Trust(ctx context.Context, certificatePEM []byte, env map[string]string) (_ map[string]string, err error) {
	i.trusting.Lock()
	defer i.trusting.Unlock()
	ctx, cancel := context.WithTimeout(ctx, trustTimeout)
	defer cancel()
	helper := i.takeEarlyTrust()
	if helper == nil {
		if helper, err = i.startTrustHelper(); err != nil {
			return nil, err
		}
	}
	defer helper.Stop() //nolint:errcheck // Its replies say how it went.
	defer context.AfterFunc(ctx, helper.Kill)()

	request := trustmsg.Request{
		Init: i.init.Proc("."), User: i.Root.Account.User(), Filter: i.backend.filters.files,
		Root: i.Root, Workspace: i.sandbox.Spec.Workspace.Target, Certificate: certificatePEM, Env: env,
	}
	request.User.RealUID = account.InitID
	var reply trustmsg.Reply
	for err = helper.Conn.Send(request); err == nil && !reply.Done; {
		var files ipc.Files
		if files, err = helper.Conn.Recv(&reply); err == nil && !reply.Done {
			var answer trustmsg.Covered
			if err := i.cover(files); err != nil {
				answer.Error = err.Error()
			}
			err = helper.Conn.Send(answer)
		}
		ipc.CloseAll(files)
	}
	if err == nil && reply.Error != "" {
		err = errors.New(reply.Error)
	}
	if err != nil {
		return nil, fmt.Errorf("install the sandbox's CA certificate: %w", errors.Join(context.Cause(ctx), err))
	}
	if reply.Skipped != "" {
		i.sandbox.Notice("some programs will not trust the sandbox's CA: %.1000s", reply.Skipped)
	}
	return reply.Env, nil
}

// cover mounts the first of two files on the second.
func (i *instance) cover(files ipc.Files) error {
	// The supervisor opens directories and a device in the sandbox by path, so no link may cover those.
	if len(files) != 2 || !nsmount.IsRegular(files[1]) {
		return ipc.ErrProtocol
	}
	mounts, err := procfs.ReadMounts(i.init.Proc("."))
	if err != nil {
		return err
	}
	if len(slices.DeleteFunc(mounts, func(m procfs.Mount) bool { return !m.Trust })) > trustmsg.MaxCovers {
		return fmt.Errorf("%d files are covered already", trustmsg.MaxCovers)
	}
	namespace, err := os.Open(i.init.Proc("ns/mnt"))
	if err != nil {
		return err
	}
	defer namespace.Close()
	return nsmount.Show(namespace, files[0], nsmount.Target{Namespace: namespace, File: files[1]})
}
