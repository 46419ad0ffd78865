package server

import (
	"context"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
)

// RotateSecret implements the API.
func (s *Server) RotateSecret(ctx context.Context, req *cordonv1.RotateSecretRequest) (*cordonv1.RotateSecretResponse, error) {
	secret := secretFromProto(req.GetSecret())
	if req.GetSecret().GetSource() != nil && secret == (spec.Secret{}) {
		return nil, invalid("secret", "the secret is empty")
	}
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &cordonv1.RotateSecretResponse{}, box.RotateSecret(ctx, callerOf(ctx), req.GetRoute(), secret)
}

func secretForms() map[cordonv1.SecretForm]route.Form {
	return map[cordonv1.SecretForm]route.Form{
		cordonv1.SecretForm_SECRET_FORM_RAW:    route.Raw,
		cordonv1.SecretForm_SECRET_FORM_BEARER: route.Bearer,
		cordonv1.SecretForm_SECRET_FORM_BASIC:  route.Basic,
	}
}

func routeFromProto(p *cordonv1.Route) spec.Route {
	return spec.Route{
		Name:     p.GetName(),
		Upstream: route.Upstream{URL: p.GetUrl(), Header: p.GetHeader(), Form: secretForms()[p.GetForm()], Username: p.GetUsername()},
		Scope:    route.Scope{Methods: p.GetMethods(), Paths: p.GetPaths()},
		Secret:   secretFromProto(p.GetSecret()), CAFile: p.GetCaFile(), MaxTokens: p.GetMaxTokens(), RewriteURLs: p.GetRewriteUrls(),
	}
}

func secretFromProto(p *cordonv1.Secret) spec.Secret {
	return spec.Secret{Value: route.Secret(p.GetValue()), File: p.GetFile(), Env: p.GetEnv(), Operator: p.GetOperator()}
}

// routeToProto says where the secret came from, and never what it is.
func routeToProto(r spec.Route) *cordonv1.Route {
	p := &cordonv1.Route{
		Name: r.Name, Url: r.URL, Header: r.Header, Username: r.Username, CaFile: r.CAFile,
		Methods: r.Methods, Paths: r.Paths, MaxTokens: r.MaxTokens, RewriteUrls: r.RewriteURLs, Secret: &cordonv1.Secret{},
	}
	for number, form := range secretForms() {
		if form == r.Form {
			p.Form = number
		}
	}
	switch {
	case r.Secret.File != "":
		p.Secret.Source = &cordonv1.Secret_File{File: r.Secret.File}
	case r.Secret.Operator != "":
		p.Secret.Source = &cordonv1.Secret_Operator{Operator: r.Secret.Operator}
	default:
		p.Secret.Source = &cordonv1.Secret_Value{}
	}
	return p
}

func routeUsageToProto(u egress.RouteUsage) *cordonv1.RouteUsage {
	return &cordonv1.RouteUsage{
		Name: u.Name, Requests: u.Requests, RefusedRequests: u.RefusedRequests, TxBytes: u.TxBytes, RxBytes: u.RxBytes,
		InputTokens: u.InputTokens, OutputTokens: u.OutputTokens, CachedInputTokens: u.CachedInputTokens,
		EstimatedTokens: u.EstimatedTokens, MaxTokens: u.MaxTokens,
	}
}
