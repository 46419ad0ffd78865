package session

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// pullWithProgress pulls the spec's image, if it has one, so that the user sees what a
// long launch is waiting for.
func (s *Session) pullWithProgress(ctx context.Context, spec *cordonv1.Spec) error {
	if image := spec.GetImage(); image.GetSource() == "" && image.GetReference() == "" || spec.GetFromSnapshot() != "" {
		return nil
	}
	_, err := s.pullFor(ctx, spec, &cordonv1.PullImageRequest{Image: spec.GetImage()})
	return err
}

// pull pulls an image. After half a second it shows progress: on one line of a terminal,
// and elsewhere in a line every few seconds.
func (s *Session) pull(ctx context.Context, req *cordonv1.PullImageRequest) (*cordonv1.StoredImage, error) {
	name := cmp.Or(req.GetImage().GetSource(), req.GetImage().GetReference())
	onTerminal, due, drawn := terminal.Is(s.Stderr), time.Now().Add(500*time.Millisecond), false
	image, err := s.Client.PullImage(ctx, req, func(p *cordonv1.PullProgress) {
		text := fmt.Sprintf("unpacking: %s of %s", humanize.IBytes(p.GetDoneBytes()), humanize.IBytes(p.GetTotalBytes()))
		switch {
		case p.GetPhase() == cordonv1.PullPhase_PULL_PHASE_WAITING:
			s.Sayf("%s: waiting for another pull of yours", name)
		case p.GetTotalBytes() == 0 || time.Now().Before(due):
		case onTerminal:
			_, _ = io.WriteString(s.Stderr, "\rsupctl: "+text+"\x1b[K")
			drawn = true
		default:
			s.Sayf("%s: %s", name, text)
			due = time.Now().Add(5 * time.Second)
		}
	})
	if drawn {
		_, _ = io.WriteString(s.Stderr, "\r\x1b[K")
	}
	if reference := req.GetImage().GetReference(); err != nil && reference != "" {
		if _, statErr := os.Lstat(reference); statErr == nil {
			err = fmt.Errorf("%w; for the local path, write ./%s", err, reference)
		}
	}
	return image, err
}

// CleanupTimeout bounds the calls that follow a command's end. No signal cancels those.
const CleanupTimeout = time.Minute

// Launch launches a sandbox and shows its notices. Unless noWait is set, it first pulls
// the spec's image, with progress shown.
func (s *Session) Launch(ctx context.Context, spec *cordonv1.Spec, noWait bool, options ...client.LaunchOption) (*client.Sandbox, error) {
	spec, err := client.ResolveSecrets(spec)
	if err != nil {
		return nil, err
	}
	s.lendToRemotes(ctx, spec)
	if noWait {
		options = append(options, client.NoWait())
	} else if err := s.pullWithProgress(ctx, spec); err != nil {
		return nil, err
	}
	sandbox, err := s.Client.Launch(ctx, spec, options...)
	if err == nil {
		s.SayAll(sandbox.Notices())
	}
	return sandbox, err
}

// Teardown ends a sandbox that Launch returned, or stops it if its spec has keep, and shows the notices that its end adds.
func (s *Session) Teardown(ctx context.Context, sandbox *client.Sandbox, keep bool) (*cordonv1.TeardownResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, CleanupTimeout)
	defer cancel()
	end := sandbox.Teardown
	if keep {
		end = func(ctx context.Context) (*cordonv1.TeardownResponse, error) { return s.stop(ctx, sandbox) }
	}
	final, err := end(ctx)
	notices := final.GetSandbox().GetNotices()
	s.SayAll(notices[min(len(notices), len(sandbox.Notices())):])
	return final, err
}
