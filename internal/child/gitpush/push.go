// Package gitpush reads a git push on its way to a server, and lets it through only if it
// creates or fast-forwards branches that have been granted. It runs in the gateway, without
// privilege, and everything that it reads is the workload's.
package gitpush

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitremote"
)

const (
	maxCommands = 1024
	// maxHeadBytes bounds what comes before the pack, most of which is a shallow clone's list of its ends.
	maxHeadBytes = 4 << 20
)

var errMalformed = errors.New("the push is malformed, or longer than can be checked")

// A Refusal says why a push may not pass.
type Refusal struct {
	// Ref is the ref to blame, if any is.
	Ref    string
	Reason string
	// Grant is the pattern of branches that would lift the refusal, if one would.
	Grant string
}

// ErrOff is the refusal of any push where none has been granted.
var ErrOff = &Refusal{Reason: "pushing with the user's credential is off", Grant: "BRANCH"}

func (r *Refusal) Error() string {
	if r.Grant == "" {
		return r.Reason
	}
	return r.Reason + "; the user can grant it with --git-push " + r.Grant
}

// A command moves one ref. An id of zeros stands for no commit.
type command struct{ old, new, ref string }

func isZero(id string) bool { return strings.Trim(id, "0") == "" }

func isID(id string) bool {
	return (len(id) == 40 || len(id) == 64) && strings.Trim(id, "0123456789abcdef") == ""
}

// A Push is the start of what git sends to receive-pack, up to the pack.
type Push struct {
	head         []byte
	commands     []command
	capabilities []string
	signed       bool
}

// Read reads the start of a push. It has no commands if git only probes, or has nothing to push.
func Read(in *bufio.Reader) (*Push, error) {
	p := &Push{}
	for {
		packet, err := readPacket(in)
		if err != nil {
			return nil, err
		}
		if p.head = appendPacket(p.head, packet); packet == nil {
			return p, nil
		}
		line, capabilities, hasCapabilities := strings.Cut(strings.TrimSuffix(string(packet), "\n"), "\x00")
		p.capabilities = append(p.capabilities, strings.Fields(capabilities)...)
		switch words := strings.Split(line, " "); {
		case len(p.head) > maxHeadBytes || len(p.commands) == maxCommands || hasCapabilities && len(p.commands) > 0:
			return nil, errMalformed
		case p.signed || line == "push-cert":
			p.signed = true
		case len(words) == 2 && words[0] == "shallow" && isID(words[1]) && !hasCapabilities:
		case len(words) == 3 && isID(words[0]) && isID(words[1]) && len(words[0]) == len(words[1]):
			p.commands = append(p.commands, command{words[0], words[1], words[2]})
		default:
			return nil, errMalformed
		}
	}
}

// Check returns a *Refusal unless each of the push's refs is a branch that matches one of patterns, and stays.
func (p *Push) Check(patterns []string) error {
	switch {
	case p.signed:
		return &Refusal{Reason: "a signed push cannot be checked"}
	case slices.ContainsFunc(p.capabilities, func(c string) bool { return strings.HasPrefix(c, "push-options") }):
		return &Refusal{Reason: "push options are not allowed, since they can make a server merge or run things"}
	}
	for _, c := range p.commands {
		switch branch, isBranch := strings.CutPrefix(c.ref, "refs/heads/"); {
		case !isBranch || !gitremote.IsBranch(branch):
			return &Refusal{Ref: c.ref, Reason: fmt.Sprintf("only branches can be pushed, and not %.100q", c.ref)}
		case isZero(c.new):
			return &Refusal{Ref: c.ref, Reason: "deleting " + branch + " is not allowed"}
		case !gitremote.Permits(patterns, branch):
			return &Refusal{Ref: c.ref, Reason: "pushing to " + branch + " has not been granted", Grant: branch}
		}
	}
	return nil
}

// An UploadPack sends a request to the server's upload-pack, and returns the answer.
type UploadPack func(request []byte) (io.ReadCloser, error)

// Forward copies a push that Check has accepted from in to out. If the push would drop commits from
// a branch, it returns a *Refusal, and has left out the pack's checksum, without which a server
// changes nothing.
func (p *Push) Forward(out io.Writer, in *bufio.Reader, server UploadPack) error {
	if _, err := out.Write(p.head); err != nil || len(p.commands) == 0 {
		return err
	}
	if slices.ContainsFunc(p.commands, func(c command) bool { return !isZero(c.old) }) {
		history, err := copyObjects(out, in, len(p.commands[0].new)/2)
		if err != nil {
			return err
		}
		for _, c := range p.commands {
			if kept, err := history.keeps(c, server); err != nil {
				return &Refusal{Ref: c.ref, Reason: "cannot tell whether it is a fast-forward: " + err.Error()}
			} else if !kept {
				return &Refusal{Ref: c.ref, Reason: "a forced push is not allowed, and this one would drop commits from " + strings.TrimPrefix(c.ref, "refs/heads/")}
			}
		}
	}
	_, err := io.Copy(out, in)
	return err
}

// Report returns a server's answer to the push, with which git shows a refusal beside its ref.
func (p *Push) Report(refusal *Refusal) []byte {
	report := appendPacket(nil, []byte("unpack ok\n"))
	for _, c := range p.commands {
		reason := refusal.Error()
		if refusal.Ref != "" && refusal.Ref != c.ref {
			reason = "another ref of this push was refused"
		}
		report = appendPacket(report, fmt.Appendf(nil, "ng %.1000s cordon: %s\n", c.ref, reason))
	}
	if report = appendPacket(report, nil); !slices.Contains(p.capabilities, "side-band-64k") {
		return report
	}
	var banded []byte
	if len(p.commands) == 0 {
		banded = appendPacket(banded, []byte(string(rune(bandError))+"cordon: "+refusal.Error()))
	}
	for chunk := range slices.Chunk(report, 32<<10) {
		banded = appendPacket(banded, append([]byte{bandData}, chunk...))
	}
	return appendPacket(banded, nil)
}
