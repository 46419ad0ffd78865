package node

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/network"
	"github.com/cordon/cordon/internal/remote/web"
)

// SetEgress replaces a running sandbox's lists and rules. If internet is nil, that choice stays as it was.
func (n *Node) SetEgress(ctx context.Context, key *keys.Key, sandbox *Sandbox, egress network.Egress, internet *bool) error {
	_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		if now.Paused() {
			return web.Errorf(http.StatusConflict, "the sandbox is paused; connect to it first")
		}
		record := now.Record
		record.Network.Egress, record.Internet = egress, cmp.Or(internet, record.Internet)
		policy, err := egress.Policy(record.hasInternet(), key.Network.Policy())
		if err != nil {
			return err
		}
		// After a crash between these steps, the empty ceiling has Run make the policy follow the record.
		if err := store(ctx, now, record, ""); err != nil {
			return err
		}
		if _, err := now.Box.UpdatePolicy(ctx, policy); err != nil {
			return errors.Join(err, store(ctx, now, now.Record, ""))
		}
		return store(ctx, now, record, ceilingOf(key))
	})
	return err
}

func store(ctx context.Context, sandbox *Sandbox, record Record, ceiling string) error {
	record.Ceiling = ceiling
	_, err := sandbox.Box.Update(ctx, &cordonv1.UpdateSandboxRequest{Metadata: &cordonv1.MetadataChange{Annotations: record.annotations()}})
	return err
}

// ceilingOf returns Record.Ceiling for a key, which is nil if it has been removed.
func ceilingOf(key *keys.Key) string {
	if key == nil {
		return "removed"
	}
	return fmt.Sprintf("%.16x", sha256.Sum256([]byte(key.Network.String())))
}

// policyUnder returns the policy that a sandbox's record and its key's ceiling call for now. One whose key has been removed reaches nothing.
func (s *Sandbox) policyUnder(key *keys.Key) (*cordonv1.UpdatePolicyRequest, error) {
	if key == nil {
		return &cordonv1.UpdatePolicyRequest{Replace: true, Mode: cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST}, nil
	}
	return s.Record.Network.Within(s.Record.hasInternet(), key.Network.Policy())
}

// networkOf returns a policy's rules as part of a spec.
func networkOf(policy *cordonv1.UpdatePolicyRequest) *cordonv1.Network {
	return &cordonv1.Network{Mode: policy.GetMode(), Allow: policy.GetAllow(), Deny: policy.GetDeny(), PublicOnly: true}
}

// fitCeiling gives a sandbox that policy, unless it has it.
func fitCeiling(ctx context.Context, key *keys.Key, sandbox *Sandbox) error {
	if sandbox.Record.Ceiling == ceilingOf(key) {
		return nil
	}
	policy, err := sandbox.policyUnder(key)
	if err != nil {
		return err
	}
	if _, err := sandbox.Box.UpdatePolicy(ctx, policy); err != nil {
		return err
	}
	return store(ctx, sandbox, sandbox.Record, ceilingOf(key))
}

// followKeys fits the running sandboxes whose keys' ceilings have changed. A paused one is fitted when it resumes.
func (n *Node) followKeys(ctx context.Context) {
	ceilings := map[string]string{}
	for _, key := range n.Keys.All() {
		ceilings[key.ID] = ceilingOf(key)
	}
	var stale []*Sandbox
	n.mu.Lock()
	for _, known := range n.known {
		if s := known.latest; !s.Paused() && s.Record.Ceiling != cmp.Or(ceilings[s.Owner], ceilingOf(nil)) {
			stale = append(stale, s)
		}
	}
	n.mu.Unlock()
	for _, sandbox := range stale {
		_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
			if now.Paused() {
				return nil
			}
			return fitCeiling(ctx, n.Keys.ByID(now.Owner), now)
		})
		if ctx.Err() != nil {
			return
		} else if err != nil {
			n.Log.Warn("cannot fit a sandbox to its key's network ceiling", "sandbox", sandbox.ID, "error", err)
		}
	}
}
