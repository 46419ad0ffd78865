package server

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/policyedit"
)

// GetCounters implements the API.
func (s *Server) GetCounters(ctx context.Context, req *cordonv1.GetCountersRequest) (*cordonv1.GetCountersResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	counters, err := box.Counters(ctx)
	return &cordonv1.GetCountersResponse{Counters: countersToProto(counters)}, err
}

// UpdatePolicy implements the API.
func (s *Server) UpdatePolicy(ctx context.Context, req *cordonv1.UpdatePolicyRequest) (*cordonv1.UpdatePolicyResponse, error) {
	var problems errdefs.Problems
	parser := spec.RuleParser{Problems: &problems}
	change := egress.Change{
		Allow: parser.Rules("allow", req.GetAllow()), Revoke: parser.Rules("revoke", req.GetRevoke()), Deny: parser.DenyRules("deny", req.GetDeny()),
		AllowPrivate: parser.Private("allow_private", req.GetAllowPrivate()), For: req.GetDuration().AsDuration(), Replace: req.GetReplace(),
	}
	if mode := modeFromProto(req.GetMode()); mode != nil {
		if change.Mode = *mode; !change.Replace || *mode == policy.None {
			problems.Addf("mode", "give allowlist or public, and only with replace; an empty allowlist closes the network")
		}
	}
	switch {
	case change.Replace && (req.GetDuration() != nil || len(req.GetRevoke())+len(req.GetGitPush()) > 0):
		problems.Addf("replace", "it excludes revoke, duration and git_push")
	case req.GetDuration() == nil:
	case change.For <= 0:
		// Read as the default, a rule computed to have no time left would last for ever.
		problems.Addf("duration", "%v is not a positive time", change.For)
	case len(req.GetAllow())+len(req.GetSecrets()) == 0:
		problems.Addf("duration", "applies only to allow rules, and there are none")
	}
	if gitremote.CheckPatterns(&problems, "git_push", req.GetGitPush()); problems.Err() != nil {
		return nil, problems.Err()
	}
	resp := &cordonv1.UpdatePolicyResponse{}
	return resp, s.editPolicy(ctx, req.GetSandbox(), func(e policyedit.Editor) (err error) {
		if secrets := specReader()(&cordonv1.Spec{Secrets: req.GetSecrets()}).Secrets; len(secrets)+len(req.GetGitPush()) > 0 || change.Replace {
			resp.Notices, err = e.UpdateWithSecrets(change, secrets, req.GetGitPush())
		} else {
			resp.Notices, err = e.Update(ctx, change)
		}
		resp.Policy, resp.Notices = policyToProto(e.Network.Rules()), append(parser.Notices, resp.Notices...)
		return err
	})
}

func (s *Server) editPolicy(ctx context.Context, ref string, edit func(policyedit.Editor) error) error {
	box, err := s.find(ctx, ref)
	if err != nil {
		return err
	}
	return box.EditPolicy(ctx, callerOf(ctx), edit)
}

// AnswerAsk implements the API.
func (s *Server) AnswerAsk(ctx context.Context, req *cordonv1.AnswerAskRequest) (_ *cordonv1.AnswerAskResponse, err error) {
	var port uint16
	if req.GetPort() != 0 {
		if port, err = portFromProto(req.GetPort(), "port"); err != nil {
			return nil, err
		}
	}
	return &cordonv1.AnswerAskResponse{}, s.editPolicy(ctx, req.GetSandbox(), func(e policyedit.Editor) error {
		return e.Answer(ctx, req.GetHost(), port, req.GetApprove(), req.GetAlways())
	})
}

// SuggestPolicy implements the API.
func (s *Server) SuggestPolicy(ctx context.Context, req *cordonv1.SuggestPolicyRequest) (*cordonv1.SuggestPolicyResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	resp := &cordonv1.SuggestPolicyResponse{Network: &cordonv1.Network{}}
	box.SyncEvents(ctx)
	if network := box.Network(); network != nil {
		resp.Network.Allow, resp.Network.AllowPrivate, resp.Notices = network.Suggest()
	}
	return resp, nil
}

// RotateSecret implements the API.
func (s *Server) RotateSecret(ctx context.Context, req *cordonv1.RotateSecretRequest) (*cordonv1.RotateSecretResponse, error) {
	secret := secretFromProto(req.GetSecret())
	if req.GetSecret().GetSource() != nil && secret == (spec.Secret{}) {
		return nil, invalid("secret", "the secret is empty")
	}
	resp := &cordonv1.RotateSecretResponse{}
	return resp, s.editPolicy(ctx, req.GetSandbox(), func(e policyedit.Editor) (err error) {
		resp.Notices, err = e.RotateSecret(req.GetRoute(), secret)
		return err
	})
}

func portFromProto(port uint32, field string) (uint16, error) {
	if port < 1 || port > 65535 {
		return 0, invalid(field, "%d is not a port; they run from 1 to 65535", port)
	}
	return uint16(port), nil
}
