package cli

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

const maxPasswordBytes = 64 << 10

// applyImage goes by the spelling alone. Were it to look for a file first, one
// that a workload left in the working directory could stand in for a reference.
func applyImage(spec *cordonv1.Spec, value string) (err error) {
	image := ensure(&spec.Image)
	image.Source, image.Reference = "", ""
	switch {
	case value == "":
		return usagef("give a path, or a reference to an image in a registry")
	case strings.ContainsRune("/.~", rune(value[0])):
		image.Source, err = specfile.HostPath(value, ".")
	case hasArchiveSuffix(value):
		return fmt.Errorf("%s would be looked for in a registry; write ./%[1]s for the file, or %[1]s:latest", value)
	default:
		image.Reference = value
	}
	return err
}

func hasArchiveSuffix(name string) bool {
	name = strings.TrimSuffix(strings.TrimSuffix(name, ".gz"), ".zst")
	return !strings.Contains(name, ":") && (strings.HasSuffix(name, ".tar") || strings.HasSuffix(name, ".tgz"))
}

// pullWithProgress readies the image of a spec that has one, so that the user
// sees what a long launch is waiting for.
func (a *app) pullWithProgress(ctx context.Context, spec *cordonv1.Spec) error {
	if image := spec.GetImage(); image.GetSource() == "" && image.GetReference() == "" {
		return nil
	}
	_, err := a.pull(ctx, &cordonv1.PullImageRequest{Image: spec.GetImage()})
	return err
}

// pull shows nothing for a pull that is quick. After that it redraws one line on
// a terminal, and elsewhere writes one now and then.
func (a *app) pull(ctx context.Context, req *cordonv1.PullImageRequest) (*cordonv1.StoredImage, error) {
	name := cmp.Or(req.GetImage().GetSource(), req.GetImage().GetReference())
	terminal, due, drawn := terminalFD(a.stderr) >= 0, time.Now().Add(500*time.Millisecond), false
	image, err := a.client.PullImage(ctx, req, func(p *cordonv1.PullProgress) {
		text := fmt.Sprintf("unpacking: %s of %s", humanize.IBytes(p.GetDoneBytes()), humanize.IBytes(p.GetTotalBytes()))
		switch {
		case p.GetPhase() == cordonv1.PullPhase_PULL_PHASE_WAITING:
			a.sayf("%s: waiting for another pull of yours", name)
		case p.GetTotalBytes() == 0 || time.Now().Before(due):
		case terminal:
			_, _ = io.WriteString(a.stderr, "\rsupctl: "+text+"\x1b[K")
			drawn = true
		default:
			a.sayf("%s: %s", name, text)
			due = time.Now().Add(5 * time.Second)
		}
	})
	if drawn {
		_, _ = io.WriteString(a.stderr, "\r\x1b[K")
	}
	if reference := req.GetImage().GetReference(); err != nil && reference != "" {
		if _, statErr := os.Lstat(reference); statErr == nil {
			err = fmt.Errorf("%w; for the local path, write ./%s", err, reference)
		}
	}
	return image, err
}

func (a *app) imagesCommand() *cobra.Command {
	cmd := a.listImagesCommand("images [ls|pull|prune]")
	cmd.Short = "List, pull and prune images"
	cmd.Long = `Images are unpacked once, into a store that is yours alone, and stay until pruned.
An IMAGE that starts with "/", "." or "~" is a root directory, an OCI layout or a
docker-save archive. Anything else is a reference to an image in a registry.`
	cmd.Example = "  supctl images\n  supctl images pull debian:13\n  supctl images prune --unused-for 168h"
	cmd.SuggestFor = []string{"image", "pull", "rmi"}
	for _, sub := range []*cobra.Command{a.listImagesCommand("ls [flags]"), a.pullImageCommand(), a.pruneImagesCommand()} {
		sub.DisableFlagsInUseLine = true
		cmd.AddCommand(sub)
	}
	return cmd
}

func (a *app) listImagesCommand(use string) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: "List unpacked images", Example: "  supctl images ls -o json", Args: operands()}
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		images, err := a.client.Images(cmd.Context())
		if err != nil {
			return err
		}
		return a.writeImages(&cordonv1.ListImagesResponse{Images: images}, *asJSON)
	}
	return cmd
}

func (a *app) writeImages(list interface {
	GetImages() []*cordonv1.StoredImage
}, asJSON bool) error {
	if asJSON {
		return writeJSON(a.stdout, list)
	}
	var t table
	t.row("DIGEST", "SIZE", "AGE", "UNUSED", "SANDBOXES", "OWNER", "NAMES")
	for _, i := range list.GetImages() {
		t.row(fmt.Sprintf("%.12s", strings.TrimPrefix(i.GetDigest(), "sha256:")), strings.ReplaceAll(humanize.IBytes(i.GetSizeBytes()), " ", ""),
			age(i.GetCreateTime()), choose(i.GetSandboxes() > 0, "", age(i.GetUseTime())), i.GetSandboxes(), i.GetOwnerUid(), strings.Join(i.GetNames(), ","))
	}
	return t.writeTo(a.stdout)
}

func (a *app) pullImageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pull IMAGE [flags]",
		Short: "Fetch and unpack an image, and print its digest",
		Long: `Pull asks the registry what a tag means now, whereas run and launch use what is
stored. They do not log in, so pull a private image first.`,
		Example: "  supctl images pull debian:13\n  supctl images pull ghcr.io/me/tools --username me < token.txt",
		Args:    operands("IMAGE"),
	}
	var username string
	cmd.Flags().Var(setString(&username), "username", "log in as `NAME`, with the password or token on stdin")
	asJSON := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var spec cordonv1.Spec
		if err := applyImage(&spec, args[0]); err != nil {
			return usageError{err}
		}
		req := &cordonv1.PullImageRequest{Image: spec.GetImage(), Refresh: true}
		if username != "" {
			password, err := a.readPassword()
			if err != nil {
				return err
			}
			req.Credentials = &cordonv1.RegistryCredentials{Username: username, Password: password}
		}
		image, err := a.pull(cmd.Context(), req)
		if err != nil {
			return err
		}
		a.sayAll(image.GetNotices())
		if *asJSON {
			return writeJSON(a.stdout, image)
		}
		return a.println(image.GetDigest())
	}
	return cmd
}

func (a *app) readPassword() (string, error) {
	if terminalFD(a.stdin) >= 0 {
		return "", usagef("--username reads the password from stdin, and a terminal would show it; use a pipe or a file")
	}
	text, err := io.ReadAll(io.LimitReader(a.stdin, maxPasswordBytes+1))
	password := strings.TrimRight(string(text), "\r\n")
	if err == nil && (password == "" || len(text) > maxPasswordBytes) {
		err = usagef("--username needs a password of 1 to %d bytes on stdin", maxPasswordBytes)
	}
	return password, err
}

func (a *app) pruneImagesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "prune [IMAGE...] [flags]",
		Short:      "Remove images that no sandbox uses, and list them",
		Long:       "Prune removes the images named, by reference, path or digest, or else all of\nyours that no sandbox uses.",
		Example:    "  supctl images prune debian:13\n  sudo supctl images prune --all-owners --unused-for 720h",
		SuggestFor: []string{"rm"},
		Args:       operands("[IMAGE...]"),
	}
	req, asJSON := &cordonv1.PruneImagesRequest{}, outputFlag(cmd)
	cmd.Flags().Var(flagFunc(func(value string) error { return applyDuration(&req.UnusedFor, value) }),
		"unused-for", "only images not pulled or launched for `DURATION`")
	cmd.Flags().BoolVar(&req.AllOwners, "all-owners", false, "prune every caller's images; admins only")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, arg := range args {
			var spec cordonv1.Spec
			if err := applyImage(&spec, arg); err != nil {
				return usageError{err}
			}
			req.Images = append(req.Images, cmp.Or(spec.GetImage().GetSource(), arg))
		}
		images, err := a.client.PruneImages(cmd.Context(), req)
		if err != nil {
			return err
		}
		return a.writeImages(&cordonv1.PruneImagesResponse{Images: images}, *asJSON)
	}
	return cmd
}
