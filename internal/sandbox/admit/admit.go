// Package admit holds a spec to the operator's policy before anything is built. It is pure.
package admit

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/routes"
)

// Check checks all that can be checked without a system call, and completes sp.
func Check(cfg *config.Config, owner caller.Identity, sp *spec.Spec) ([]string, error) {
	imposed, err := requireGVisor(cfg, owner, sp)
	if err != nil {
		return nil, err
	}
	notices, err := sp.Normalize()
	if err != nil {
		return nil, err
	}
	if err := plan.CheckUser(owner, sp.User); err != nil {
		return nil, err
	}
	if sp.FullFilesystem && cfg.SharedRoots != nil {
		return nil, errdefs.New(errdefs.PolicyConflict, "spec.filesystem", "full is not available: the operator shares only %q", cfg.SharedRoots)
	}
	if sp.Nested && sp.Isolation != spec.GVisor && !cfg.AllowNested {
		return nil, errdefs.New(errdefs.PolicyConflict, spec.NestedField, "the operator does not permit it")
	}
	op := routes.Operator(cfg, owner, sp)
	rules, err := policy.New(op, sp.Network.Request)
	if err == nil {
		err = rules.CheckStandIns(cfg.Network.StandInRange)
	}
	if err == nil && sp.Broker != "" {
		err = op.CheckBroker(sp.Broker)
	}
	if err != nil {
		return nil, routes.NotePublicOnly(sp, policyError(err, len(sp.Network.Allow)))
	}
	if err := routes.Admit(cfg, owner, sp); err != nil {
		return nil, err
	}
	sp.Limits = sp.Limits.Or(cfg.Defaults.Limits())
	idle := rules.IdleRules(sp.Network.Request.Allow[:len(sp.Network.Allow)])
	return slices.Concat(imposed, notices, ruleset.First(idle)), nil
}

// requireGVisor makes sp ask for gVisor if the operator requires that of owner.
func requireGVisor(cfg *config.Config, owner caller.Identity, sp *spec.Spec) (notices []string, err error) {
	if !cfg.GVisor.IsRequiredOf(owner.UID, owner.GIDs()) {
		return nil, nil
	}
	if sp.Isolation == spec.Native {
		return nil, errdefs.New(errdefs.PolicyConflict, spec.IsolationField, "the operator requires gvisor")
	}
	if sp.Isolation != spec.DefaultIsolation {
		return nil, nil
	}
	if sp.Isolation = spec.GVisor; sp.Workspace.Source != "" && !sp.Workspace.CopyOnWrite {
		notices = []string{"the operator requires gVisor, so the workspace is copy-on-write: its changes reach the host only when they are applied"}
	}
	return notices, nil
}

// policyError classifies a refusal. The allow rules after the first ownRules are those of secrets.
func policyError(err error, ownRules int) error {
	refusal, ok := errors.AsType[*policy.Error](err)
	if !ok {
		return err
	}
	reason, field := errdefs.InvalidArgument, "spec.network."+string(refusal.Field)
	if refusal.Forbidden {
		reason = errdefs.PolicyConflict
	} else if refusal.TooMany {
		reason = errdefs.QuotaExceeded
	}
	if refusal.Field == policy.FieldBroker {
		field = spec.BrokerField
	} else if refusal.Field == policy.FieldAllow && refusal.Index >= ownRules {
		field = "spec.secrets"
	} else if refusal.Index >= 0 {
		field += fmt.Sprintf("[%d]", refusal.Index)
	}
	return errdefs.New(reason, field, "%s", refusal.Message)
}
