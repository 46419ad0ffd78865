package rootfs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/passwd"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
)

// A Base is a root that was built before its plan was known. It lacks the
// account, the size and the mounts.
type Base struct {
	// accounts are /etc's passwd and group, in the layer beneath the overlay.
	accounts map[string]*os.File
	system   passwd.Accounts
}

// NewBase is the first half of Build. The result is good for as long as the host's mounts,
// accounts, certificates and settings files stay the same, which the supervisor watches.
func NewBase(plan rootplan.Plan) (*Base, error) {
	const enough = 1 << 20
	base := &Base{accounts: map[string]*os.File{}, system: readSystemAccounts(plan)}
	plan.Account, plan.PrivateBytes = rootplan.Account{Groups: []rootplan.Group{{}}}, enough
	return base, enter(plan, nil, base.system, func() (err error) {
		for name := range accountFiles(plan.Account) {
			if base.accounts[name], err = os.OpenFile(stage+"/etc/"+name, os.O_WRONLY|os.O_TRUNC, 0); err != nil {
				return err
			}
		}
		return nil
	})
}

// Finish is the second half of Build. It fails unless plan.FitsBase.
func (b *Base) Finish(plan rootplan.Plan, files ipc.Files) error {
	if !plan.FitsBase() {
		return errors.New("the root was built for another kind of plan")
	}
	return runSteps([]step{
		{"take the workload's groups", func() error { return unix.Setgroups(plan.Account.GIDs()) }},
		{"size the root", func() error {
			return unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV, tmpfsOptions(plan.PrivateBytes))
		}},
		// Changing a lower layer is safe here: nothing has been looked up in /etc's overlay, so it has cached nothing.
		{"write the accounts", func() error { return b.writeAccounts(etcFiles(plan, b.system)) }},
		{"make the home", func() error { return makeHome("", plan.Account) }},
		{"show the sandbox's cgroups", func() error { return showOwnCgroups(plan.Cgroups) }},
		{"attach mounts", func() error { return attachAll(plan, files) }},
	})
}

func (b *Base) writeAccounts(texts map[string]string) error {
	for name, file := range b.accounts {
		if _, err := file.WriteString(texts[name]); err != nil {
			return err
		}
		if err := file.Close(); err != nil {
			return err
		}
	}
	return nil
}
