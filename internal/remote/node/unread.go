package node

import (
	"context"
	"maps"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// UnreadKey returns a command's key in Record.Unread. A later run of the sandbox can have the same id again.
func UnreadKey(command *cordonv1.CommandInfo) string {
	return command.GetId() + " " + command.GetStartTime().AsTime().Format("20060102150405.000")
}

// SetUnread stores where a command's next client is to begin, or with nil forgets that. The supervisor
// cannot know it, since what it has sent may not have been passed on.
func (n *Node) SetUnread(ctx context.Context, sandbox *Sandbox, command *cordonv1.CommandInfo, offsets *[2]uint64) error {
	_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
		commands, err := now.Box.Commands(ctx)
		if err != nil {
			return err
		}
		record := now.Record
		record.Unread = map[string][2]uint64{}
		for _, c := range commands {
			if at, ok := now.Record.Unread[UnreadKey(c)]; ok {
				record.Unread[UnreadKey(c)] = at
			}
		}
		if delete(record.Unread, UnreadKey(command)); offsets != nil {
			record.Unread[UnreadKey(command)] = *offsets
		}
		if maps.Equal(record.Unread, now.Record.Unread) {
			return nil
		}
		return store(ctx, now, record, record.Ceiling)
	})
	return err
}
