// Package sdk defines the hidden command `supctl sdk`, with which the TypeScript and Python clients use
// profiles and the user's git credentials. It runs with the user's rights.
//
// Each subcommand reads one protobuf message from stdin, and writes one reply in JSON to stdout. Both may
// hold secrets, so neither is ever an argument or a file.
package sdk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/remotes"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// maxRequest is the API's limit on a request.
const maxRequest = 4 << 20

// reply is the output of a subcommand. It has either Message or Error.
type reply struct {
	// Message is a protobuf message, which JSON has in base64.
	Message []byte   `json:"message,omitempty"`
	Notices []string `json:"notices,omitempty"`
	Error   *failure `json:"error,omitempty"`
}

// failure has the fields of the SDKs' CordonError.
type failure struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
	Field   string `json:"field"`
}

// Command returns `supctl sdk`, with its subcommands.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{Use: "sdk", Short: "Serve the TypeScript and Python clients", Example: "  supctl sdk spec --profile npm </dev/null | wc -c", Hidden: true}
	spec := &cobra.Command{Use: "spec", Short: "Add profiles and git credentials to a Spec", Args: cmdline.Operands()}
	profiles := spec.Flags().StringArray("profile", nil, "add the profile `NAME`; repeatable")
	credentials := spec.Flags().Bool("git-credentials", false, "add a secret for each git remote of the workspace that may be reached")
	spec.RunE = answer(sess, func(ctx context.Context, sess *session.Session, spec *cordonv1.Spec) (proto.Message, error) {
		if err := specflag.ApplyProfiles(ctx, sess, spec, *profiles); err != nil {
			return nil, &client.Error{Reason: cordonv1.ErrorReason_ERROR_REASON_INVALID_ARGUMENT, Field: "profiles", Message: err.Error()}
		}
		if *credentials {
			addGitCredentials(ctx, sess, spec)
		}
		return spec, nil
	})
	cmd.AddCommand(spec, &cobra.Command{
		Use: "update-policy", Short: "Make an UpdatePolicy call, with git credentials added", Args: cmdline.Operands(),
		RunE: answer(sess, updatePolicy),
	})
	return cmd
}

// addGitCredentials adds a secret for each git remote of the workspace that the sandbox may reach.
func addGitCredentials(ctx context.Context, sess *session.Session, spec *cordonv1.Spec) {
	pushes := len(spec.GetNetwork().GetGitPush()) > 0
	secrets, notices := remotes.Secrets(ctx, profile.Env(spec), spec, remotes.ReachOf(spec), pushes)
	spec.Secrets = append(spec.Secrets, secrets...)
	sess.SayAll(notices)
	if pushes && !slices.ContainsFunc(spec.GetSecrets(), func(s *cordonv1.HostSecret) bool { return s.GetGit() != nil }) {
		sess.Sayf("network.git_push has no effect yet: the host of no https or ssh remote of the workspace is allowed")
	}
}

func updatePolicy(ctx context.Context, sess *session.Session, change *cordonv1.UpdatePolicyRequest) (_ proto.Message, err error) {
	// This client leaves advice in the API's terms, which are the SDKs'.
	if sess.Client, err = client.New(sess.Socket); err != nil {
		return nil, err
	}
	defer sess.Client.Close()
	if err := sess.UpdatePolicy(ctx, change.GetSandbox(), change); err != nil {
		return nil, err
	}
	record, err := sess.Client.Sandbox(change.GetSandbox()).Get(ctx)
	return &cordonv1.UpdatePolicyResponse{Policy: record.GetPolicy()}, err
}

// answer returns a cobra function that reads a request, calls handle, and writes the reply.
// What handle says on its session becomes the reply's notices.
func answer[T any, Request interface {
	*T
	proto.Message
}](sess *session.Session, handle func(context.Context, *session.Session, Request) (proto.Message, error)) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, _ []string) error {
		if !isPipe(sess.Stdout) {
			return errors.New("the reply may hold secrets, so stdout must be a pipe")
		}
		request := Request(new(T))
		if err := read(sess.Stdin, request); err != nil {
			return err
		}
		var said strings.Builder
		var out reply
		message, err := handle(cmd.Context(), &session.Session{Stdin: sess.Stdin, Stdout: io.Discard, Stderr: &said, Socket: sess.Socket, Client: sess.Client}, request)
		if err == nil {
			out.Message, err = proto.Marshal(message)
		}
		if err != nil {
			out.Error = describe(err)
		}
		for line := range strings.Lines(said.String()) {
			out.Notices = append(out.Notices, strings.TrimSpace(strings.TrimPrefix(line, "supctl: ")))
		}
		return json.NewEncoder(sess.Stdout).Encode(out)
	}
}

func read(in io.Reader, request proto.Message) error {
	data, err := io.ReadAll(io.LimitReader(in, maxRequest+1))
	if err == nil && len(data) > maxRequest {
		err = fmt.Errorf("it is larger than %d MiB", maxRequest>>20)
	}
	if err == nil {
		err = proto.Unmarshal(data, request)
	}
	if err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	return nil
}

// isPipe reports whether w is a pipe, or a socket, which Node gives a child in place of one.
func isPipe(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&(fs.ModeNamedPipe|fs.ModeSocket) != 0
}

func describe(err error) *failure {
	f := &failure{Reason: "UNSPECIFIED", Message: err.Error()}
	if refusal, ok := errors.AsType[*client.Error](err); ok {
		f.Reason, f.Field = strings.TrimPrefix(refusal.Reason.String(), "ERROR_REASON_"), refusal.Field
	} else if errors.Is(err, client.ErrUnreachable) {
		f.Reason = "UNREACHABLE"
	}
	return f
}
