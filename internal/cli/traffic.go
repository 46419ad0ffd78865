package cli

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func (a *app) countersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "counters ID [flags]",
		Short:   "Show a sandbox's traffic by host, and what it was refused",
		Long:    "Counters shows the kernel's counts for each host, headers included, and the refusals.\nTX is what the sandbox sent.",
		Example: "  supctl counters dev\n  supctl counters dev -o json | jq -r '.hosts[] | [.host, .txBytes] | @tsv'",
		Args:    operands("ID"),
	}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		counters, err := a.client.Sandbox(args[0]).Counters(cmd.Context())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return writeJSON(a.stdout, counters)
		default:
			return writeCounters(a.stdout, counters)
		}
	}
	return cmd
}

func writeCounters(w io.Writer, c *cordonv1.Counters) error {
	var hosts, denials, totals table
	hosts.row("HOST", "TX-BYTES", "RX-BYTES", "TX-PACKETS", "RX-PACKETS")
	for _, h := range c.GetHosts() {
		hosts.row(h.GetHost(), h.GetTxBytes(), h.GetRxBytes(), h.GetTxPackets(), h.GetRxPackets())
	}
	if len(c.GetDenials()) > 0 {
		denials.row("REFUSED", "COUNT", "REASON")
	}
	for _, d := range c.GetDenials() {
		denials.row(destination(d.GetHost(), d.GetPort(), d.GetProtocol()), d.GetCount(), refusalReason(d))
	}
	if c.GetRefusedPackets() > 0 {
		totals.field("Rejected by the firewall:", plural(c.GetRefusedPackets(), "packet")+", "+specfile.FormatSize(c.GetRefusedBytes()))
	}
	totals.field("Charged to the quota:", sizef("%s", c.GetQuotaUsedBytes()))

	err := hosts.writeTo(w)
	for _, t := range []table{routeUsageTable(c.GetRoutes()), denials, totals} {
		if err == nil && len(t.rows) > 0 {
			if _, err = io.WriteString(w, "\n"); err == nil {
				err = t.writeTo(w)
			}
		}
	}
	return err
}

func (a *app) eventsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events [ID] [flags]",
		Short: "Show lookups, connections, refusals and other events",
		Long:  "Events prints the events that are still kept, of one sandbox or of all of yours.\nWith -o json it prints one JSON object to a line.",
		Example: `  supctl events dev
  supctl events -f
  supctl events dev -f --after 120 -o json`,
		Args: operands("[ID]"),
	}
	var options client.EventOptions
	asJSON := outputFlag(cmd)
	cmd.Flags().BoolVarP(&options.Follow, "follow", "f", false, "wait for new events, until the sandbox ends")
	after := cmd.Flags().Uint64("after", 0, "skip the sandbox's events up to sequence number `N`")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, events := cmd.Context(), a.client.Events
		if len(args) > 0 {
			events = a.client.Sandbox(args[0]).Events
		}
		if *after > 0 {
			if len(args) == 0 {
				return usagef("--after needs an ID, since each sandbox numbers its own events")
			}
			record, err := a.client.Sandbox(args[0]).Get(ctx)
			if err != nil {
				return err
			}
			options.Cursor = client.Cursor{record.GetId(): *after}
		}
		for event, err := range events(ctx, options) {
			if err == nil && *asJSON {
				err = writeJSONLine(a.stdout, event)
			} else if err == nil {
				err = a.println(eventLine(event))
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return cmd
}

func eventLine(e *cordonv1.Event) string {
	parts := []string{
		e.GetTime().AsTime().Local().Format("2006-01-02T15:04:05.000Z07:00"),
		e.GetSandboxId(), strconv.FormatUint(e.GetSequence(), 10), enumName(e.GetType()),
	}
	if e.GetHost() != "" {
		parts = append(parts, destination(e.GetHost(), e.GetPort(), e.GetProtocol()))
	}
	detail := func(key, value string) {
		if value != "" {
			parts = append(parts, key+"="+value)
		}
	}
	detail("reason", choose(e.GetReason() == cordonv1.EventReason_EVENT_REASON_UNSPECIFIED, "", enumName(e.GetReason())))
	detail("address", e.GetAddress())
	detail("rule", e.GetRule())
	detail("command", e.GetCommandId())
	detail("tokens", choose(e.GetRouteTokens() == 0, "", fmt.Sprint(e.GetRouteTokens())))
	detail("count", choose(e.GetCount() <= 1, "", fmt.Sprint(e.GetCount())))
	if e.GetMessage() != "" {
		parts = append(parts, "("+e.GetMessage()+")")
	}
	return strings.Join(parts, " ")
}
