// Package admit holds a spec to the operator's policy before anything is built. It is pure.
package admit

import (
	"errors"
	"fmt"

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
	if sp.Nested && !cfg.AllowNested {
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
		return nil, policyError(err, len(sp.Network.Allow))
	}
	if err := routes.Admit(cfg, owner, sp); err != nil {
		return nil, err
	}
	sp.Limits = sp.Limits.Or(cfg.Defaults.Limits())
	idle := rules.IdleRules(sp.Network.Request.Allow[:len(sp.Network.Allow)])
	return append(notices, ruleset.First(idle)...), nil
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
