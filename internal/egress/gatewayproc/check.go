package gatewayproc

import (
	"errors"
	"net/netip"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

// checkRequest returns an error for a request that is malformed, whatever it asks for.
func checkRequest(r gatewaymsg.Request) error {
	if len(r.Reports) > gatewaymsg.MaxReports || len(r.Reports) > 0 && r.Op != gatewaymsg.OpReport && r.Op != gatewaymsg.OpTell {
		return errors.New("too many reports")
	}
	errs := []error{checkTarget(r.Target)}
	for _, report := range r.Reports {
		if max(len(report.Detail), len(report.Method), len(report.Path)) > gatewaymsg.MaxText || report.Count == 0 || !isPlain(report.Address) || !isPlain(report.Own) {
			return errors.New("a malformed report")
		}
		errs = append(errs, checkTarget(report.Target), checkTarget(report.Via))
	}
	return errors.Join(errs...)
}

// checkTarget returns an error unless t is canonical or zero.
func checkTarget(t policy.Target) error {
	if t.Name != "" {
		if name, err := policy.CanonicalName(t.Name); err != nil || name != t.Name || t.Addr.IsValid() {
			return errors.New("a name that is not canonical")
		}
	}
	if !isPlain(t.Addr) || t.Protocol != 0 && t.Protocol != policy.TCP && t.Protocol != policy.UDP {
		return errors.New("a malformed destination")
	}
	return nil
}

func isPlain(addr netip.Addr) bool { return addr.Zone() == "" && !addr.Is4In6() }
