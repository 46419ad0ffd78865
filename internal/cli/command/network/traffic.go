package network

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
)

// CountersCommand returns `supctl counters`.
func CountersCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "counters ID [flags]",
		Short:   "Show a sandbox's traffic by host, and what it was refused",
		Long:    "Counters shows the kernel's counts for each host, headers included, and the refusals.\nTX is what the sandbox sent.",
		Example: "  supctl counters dev\n  supctl counters dev -o json | jq -r '.hosts[] | [.host, .txBytes] | @tsv'",
		Args:    cmdline.Operands("ID"),
	}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		counters, err := sess.Client.Sandbox(args[0]).Counters(cmd.Context())
		switch {
		case err != nil:
			return err
		case *asJSON:
			return output.WriteJSON(sess.Stdout, counters)
		default:
			return writeCounters(sess.Stdout, counters)
		}
	}
	return cmd
}

func writeCounters(w io.Writer, c *cordonv1.Counters) error {
	var hosts, denials, totals output.Table
	hosts.Row("HOST", "TX-BYTES", "RX-BYTES", "TX-PACKETS", "RX-PACKETS")
	for _, h := range c.GetHosts() {
		hosts.Row(h.GetHost(), h.GetTxBytes(), h.GetRxBytes(), h.GetTxPackets(), h.GetRxPackets())
	}
	if len(c.GetDenials()) > 0 {
		denials.Row("REFUSED", "COUNT", "REASON")
	}
	for _, d := range c.GetDenials() {
		denials.Row(output.Destination(d.GetHost(), d.GetPort(), d.GetProtocol()), d.GetCount(), explain.RefusalReason(d))
	}
	if c.GetRefusedPackets() > 0 {
		totals.Field("Rejected by the firewall:", output.Plural(c.GetRefusedPackets(), "packet")+", "+specfile.FormatSize(c.GetRefusedBytes()))
	}
	totals.Field("Charged to the quota:", output.Sizef("%s", c.GetQuotaUsedBytes()))

	err := hosts.Print(w)
	for _, t := range []output.Table{routeUsageTable(c.GetRoutes()), denials, totals} {
		if err == nil && len(t.Rows) > 0 {
			if _, err = io.WriteString(w, "\n"); err == nil {
				err = t.Print(w)
			}
		}
	}
	return err
}

// EventsCommand returns `supctl events`.
func EventsCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "events [ID] [flags]",
		Short: "Show lookups, connections, refusals and other events",
		Long:  "Events prints the events that are still kept, of one sandbox or of all of yours.\nWith -o json it prints one JSON object to a line.",
		Example: `  supctl events dev
  supctl events -f
  supctl events dev -f --after 120 -o json`,
		Args: cmdline.Operands("[ID]"),
	}
	var options client.EventOptions
	asJSON := cmdline.OutputFlag(cmd)
	cmd.Flags().BoolVarP(&options.Follow, "follow", "f", false, "wait for new events, until the sandbox ends")
	after := cmd.Flags().Uint64("after", 0, "skip the sandbox's events up to sequence number `N`")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, events := cmd.Context(), sess.Client.Events
		if len(args) > 0 {
			events = sess.Client.Sandbox(args[0]).Events
		}
		if *after > 0 {
			if len(args) == 0 {
				return cmdline.Usagef("--after needs an ID, since each sandbox numbers its own events")
			}
			record, err := sess.Client.Sandbox(args[0]).Get(ctx)
			if err != nil {
				return err
			}
			options.Cursor = client.Cursor{record.GetId(): *after}
		}
		for event, err := range events(ctx, options) {
			if err == nil && *asJSON {
				err = output.WriteJSONLine(sess.Stdout, event)
			} else if err == nil {
				err = sess.Println(eventLine(event))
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
		e.GetSandboxId(), strconv.FormatUint(e.GetSequence(), 10), output.EnumName(e.GetType()),
	}
	if e.GetHost() != "" {
		parts = append(parts, output.Destination(e.GetHost(), e.GetPort(), e.GetProtocol()))
	}
	detail := func(key, value string) {
		if value != "" {
			parts = append(parts, key+"="+value)
		}
	}
	detail("reason", output.Choose(e.GetReason() == cordonv1.EventReason_EVENT_REASON_UNSPECIFIED, "", output.EnumName(e.GetReason())))
	detail("address", e.GetAddress())
	detail("rule", e.GetRule())
	detail("command", e.GetCommandId())
	detail("tokens", output.Choose(e.GetRouteTokens() == 0, "", fmt.Sprint(e.GetRouteTokens())))
	detail("count", output.Choose(e.GetCount() <= 1, "", fmt.Sprint(e.GetCount())))
	if e.GetMessage() != "" {
		parts = append(parts, "("+e.GetMessage()+")")
	}
	return strings.Join(parts, " ")
}
