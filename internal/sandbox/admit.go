package sandbox

import (
	"errors"
	"fmt"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/routes"
)

// Admit holds sp to the checks with which a Launch begins, and completes it. It
// launches nothing, and opens no path.
func (m *Manager) Admit(owner caller.Identity, sp *spec.Spec) (notices []string, err error) {
	return admit(m.Config(), owner, sp)
}

// WithPath runs use with an opener that works as it would in owner's launch of sp,
// which Admit has completed. An error is classified as one about the path in field.
func (m *Manager) WithPath(owner caller.Identity, sp *spec.Spec, field string, use func(*caller.Opener) error) error {
	return plan.Request{Owner: owner, Spec: sp, SharedRoots: m.Config().SharedRoots}.WithOpener(func(opener *caller.Opener) error {
		if err := use(opener); err != nil {
			return hostpath.Error(field, err)
		}
		return nil
	})
}

// admit checks all that can be checked without a system call, and completes sp.
func admit(cfg *config.Config, owner caller.Identity, sp *spec.Spec) ([]string, error) {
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
