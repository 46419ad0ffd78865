package server

import (
	"math"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/server/copier"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
)

// A spec's fields are copied to and from the API by name, so a new one needs no line
// here unless its types differ. The copiers are built on first use, since every child
// of the supervisor runs this package's initialisers.
var (
	specReader = sync.OnceValue(func() func(*cordonv1.Spec) spec.Spec {
		return copier.ByFieldName[*cordonv1.Spec, spec.Spec](
			copier.Via((*durationpb.Duration).AsDuration), copier.Via(timeFromProto), copier.Via((*cordonv1.Broker).GetUpstream), copier.Via(modeFromProto), copier.Via(formFromProto), copier.Via(secretFromProto))
	})
	specWriter = sync.OnceValue(func() func(spec.Spec) *cordonv1.Spec {
		return copier.ByFieldName[spec.Spec, *cordonv1.Spec](
			copier.Via(optionalDuration), copier.Via(timeToProto), copier.Via(brokerToProto), copier.Via(modeToProto), copier.Via(formToProto), copier.Via(secretToProto))
	})
)

func specFromProto(p *cordonv1.Spec) (spec.Spec, error) {
	s := specReader()(p)
	s.FullFilesystem = p.GetFilesystem() == cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL
	if p.GetBroker() != nil && s.Broker == "" {
		return s, invalid(spec.BrokerField, "write it as unix:PATH or HOST:PORT")
	}
	return s, nil
}

// specToProto leaves out the values of variables and secrets.
func specToProto(s spec.Spec) *cordonv1.Spec {
	s.ForgetValues()
	p := specWriter()(s)
	for i, secret := range s.Secrets {
		if len(secret.Headers) > 0 && secret.Secret == (spec.Secret{}) {
			p.Secrets[i].Secret = nil
		}
	}
	p.Filesystem = cordonv1.FilesystemMode_FILESYSTEM_MODE_SCOPED
	if s.FullFilesystem {
		p.Filesystem = cordonv1.FilesystemMode_FILESYSTEM_MODE_FULL
	}
	return p
}

func timeFromProto(p *timestamppb.Timestamp) time.Time {
	if p == nil {
		return time.Time{}
	}
	return p.AsTime()
}

func brokerToProto(upstream string) *cordonv1.Broker {
	if upstream == "" {
		return nil
	}
	return &cordonv1.Broker{Upstream: upstream}
}

// modeFromProto returns nil for an unspecified mode.
func modeFromProto(p cordonv1.NetworkMode) *policy.Mode {
	for _, mode := range []policy.Mode{policy.None, policy.Allowlist, policy.Public} {
		if modeToProto(mode) == p {
			return &mode
		}
	}
	return nil
}

func modeToProto(mode policy.Mode) cordonv1.NetworkMode {
	switch mode {
	case policy.Allowlist:
		return cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST
	case policy.Public:
		return cordonv1.NetworkMode_NETWORK_MODE_PUBLIC
	default:
		return cordonv1.NetworkMode_NETWORK_MODE_NONE
	}
}

func formFromProto(p cordonv1.SecretForm) route.Form {
	for _, form := range []route.Form{route.Raw, route.Bearer, route.Basic} {
		if formToProto(form) == p {
			return form
		}
	}
	return ""
}

func formToProto(form route.Form) cordonv1.SecretForm {
	return map[route.Form]cordonv1.SecretForm{
		route.Raw:    cordonv1.SecretForm_SECRET_FORM_RAW,
		route.Bearer: cordonv1.SecretForm_SECRET_FORM_BEARER,
		route.Basic:  cordonv1.SecretForm_SECRET_FORM_BASIC,
	}[form]
}

func secretFromProto(p *cordonv1.Secret) spec.Secret {
	return spec.Secret{Value: route.Secret(p.GetValue()), File: p.GetFile(), Env: p.GetEnv(), Operator: p.GetOperator(), ValueFrom: p.GetValueFrom()}
}

// secretToProto says where a secret came from, and never what it is.
func secretToProto(s spec.Secret) *cordonv1.Secret {
	switch {
	case s.File != "":
		return &cordonv1.Secret{Source: &cordonv1.Secret_File{File: s.File}, ValueFrom: s.ValueFrom}
	case s.Operator != "":
		return &cordonv1.Secret{Source: &cordonv1.Secret_Operator{Operator: s.Operator}, ValueFrom: s.ValueFrom}
	}
	return &cordonv1.Secret{Source: &cordonv1.Secret_Value{}, ValueFrom: s.ValueFrom}
}

func metadataFromProto(p *cordonv1.MetadataChange) spec.MetadataChange {
	return spec.MetadataChange{
		Metadata:     spec.Metadata{Labels: p.GetLabels(), Annotations: p.GetAnnotations()},
		RemoveLabels: p.GetRemoveLabels(), RemoveAnnotations: p.GetRemoveAnnotations(),
	}
}

func updateFromProto(metadata *cordonv1.MetadataChange, lifetime *cordonv1.Lifetime) spec.Update {
	u := spec.Update{Metadata: metadataFromProto(metadata)}
	if lifetime != nil {
		u.Lifetime = new(specReader()(&cordonv1.Spec{Lifetime: lifetime}).Lifetime)
	}
	return u
}

func imageFromProto(p *cordonv1.Image) *spec.Image {
	return specReader()(&cordonv1.Spec{Image: p}).Image
}

// commandFromProto also checks the command, whose place in the request is field.
func commandFromProto(p *cordonv1.Command, field string) (spec.Command, error) {
	c := spec.Command{Argv: p.GetArgv(), Env: p.GetEnv(), Cwd: p.GetCwd(), Timeout: p.GetTimeout().AsDuration(), MergeStderr: p.GetMergeStderr(), User: p.GetUser(), CwdFromHome: p.GetCwdFromHome(), Annotation: p.GetAnnotation()}
	if size := p.GetTerminal(); size != nil {
		c.Terminal = new(sizeFromProto(size))
	}
	return c, c.Check(field)
}

func sizeFromProto(p *cordonv1.TerminalSize) spec.TerminalSize {
	return spec.TerminalSize{
		Columns: p.GetColumns(), Rows: p.GetRows(),
		WidthPixels: uint16(min(p.GetWidthPixels(), math.MaxUint16)), HeightPixels: uint16(min(p.GetHeightPixels(), math.MaxUint16)),
	}
}
