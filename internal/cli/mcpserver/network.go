package mcpserver

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// maxReported is how many rules of a kind, and how many hosts, the model is told of.
const maxReported = 100

type noInput struct{}

func (noInput) subject() string { return "" }

func (s *server) addNetworkReport() {
	add(s, gate.KindReadOnly, &mcp.Tool{
		Name:        toolNetworkReport,
		Description: "Says which hosts the sandbox may reach, its traffic with each so far, and what it was refused and why.",
	}, s.networkReport)
}

func (s *server) networkReport(ctx context.Context, _ noInput) (*mcp.CallToolResult, error) {
	record, err := s.Sandbox.Get(ctx)
	if err != nil {
		return nil, err
	}
	counters, err := s.Sandbox.Counters(ctx)
	if err != nil {
		return nil, err
	}
	policy := record.GetPolicy()
	allowed := "allowed: " + listOf(policy.GetAllow(), (*cordonv1.Rule).GetRule)
	if policy.GetMode() == cordonv1.NetworkMode_NETWORK_MODE_PUBLIC {
		allowed += "; and TCP to any public host"
	}
	lines := []string{
		allowed,
		"denied by rule: " + listOf(policy.GetDeny(), (*cordonv1.Rule).GetRule),
		"traffic: " + listOf(counters.GetHosts(), func(h *cordonv1.HostCounters) string {
			return fmt.Sprintf("%s (%d bytes sent, %d received)", h.GetHost(), h.GetTxBytes(), h.GetRxBytes())
		}),
	}
	return text(strings.Join(append(lines, s.refusals(counters.GetDenials())...), "\n")), nil
}

func listOf[T any](items []T, describe func(T) string) string {
	var words []string
	for _, item := range items[:min(len(items), maxReported)] {
		words = append(words, describe(item))
	}
	if more := len(items) - maxReported; more > 0 {
		words = append(words, fmt.Sprintf("and %d more", more))
	}
	return cmp.Or(strings.Join(words, ", "), "none")
}
