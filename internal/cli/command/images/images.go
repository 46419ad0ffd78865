// Package images is `supctl images`, which lists, pulls and prunes the caller's images. It
// runs with the user's rights.
package images

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/cli/terminal"
)

const maxPasswordBytes = 64 << 10

// Command returns `supctl images`, with its subcommands.
func Command(sess *session.Session) *cobra.Command {
	cmd := listImagesCommand(sess, "images [ls|pull|prune]")
	cmd.Short = "List, pull and prune images"
	cmd.Long = `Images are unpacked once, into a store that is yours alone, and stay until pruned.
An IMAGE that starts with "/", "." or "~" is a root directory, an OCI layout or a
docker-save archive. Anything else is a reference to an image in a registry.`
	cmd.Example = "  supctl images\n  supctl images pull debian:13\n  supctl images prune --unused-for 168h"
	cmd.SuggestFor = []string{"image", "pull", "rmi"}
	for _, sub := range []*cobra.Command{listImagesCommand(sess, "ls [flags]"), pullImageCommand(sess), pruneImagesCommand(sess)} {
		sub.DisableFlagsInUseLine = true
		cmd.AddCommand(sub)
	}
	return cmd
}

func listImagesCommand(sess *session.Session, use string) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: "List unpacked images", Example: "  supctl images ls -o json", Args: cmdline.Operands()}
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		images, err := sess.Client.Images(cmd.Context())
		if err != nil {
			return err
		}
		return writeImages(sess, &cordonv1.ListImagesResponse{Images: images}, *asJSON)
	}
	return cmd
}

func writeImages(sess *session.Session, list interface {
	GetImages() []*cordonv1.StoredImage
}, asJSON bool) error {
	if asJSON {
		return output.WriteJSON(sess.Stdout, list)
	}
	var t output.Table
	t.Row("DIGEST", "SIZE", "AGE", "UNUSED", "SANDBOXES", "OWNER", "NAMES")
	for _, i := range list.GetImages() {
		t.Row(fmt.Sprintf("%.12s", strings.TrimPrefix(i.GetDigest(), "sha256:")), strings.ReplaceAll(humanize.IBytes(i.GetSizeBytes()), " ", ""),
			output.Age(i.GetCreateTime()), output.Choose(i.GetSandboxes() > 0, "", output.Age(i.GetUseTime())), i.GetSandboxes(), i.GetOwnerUid(), strings.Join(i.GetNames(), ","))
	}
	return t.Print(sess.Stdout)
}

func pullImageCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pull IMAGE [flags]",
		Short: "Fetch and unpack an image, and print its digest",
		Long: `Pull asks the registry what a tag means now, whereas run and launch use what is
stored. All three use the login that "docker login" has saved, if there is one.`,
		Example: "  supctl images pull debian:13\n  supctl images pull ghcr.io/me/tools --username me < token.txt",
		Args:    cmdline.Operands("IMAGE"),
	}
	var username string
	cmd.Flags().Var(cmdline.SetString(&username), "username", "log in as `NAME`, with the password or token on stdin")
	asJSON := cmdline.OutputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		var spec cordonv1.Spec
		if err := specflag.SetImage(&spec, args[0]); err != nil {
			return cmdline.Usagef("%w", err)
		}
		req := &cordonv1.PullImageRequest{Image: spec.GetImage(), Refresh: true}
		if username != "" {
			password, err := readPassword(sess)
			if err != nil {
				return err
			}
			req.Credentials = &cordonv1.RegistryCredentials{Username: username, Password: password}
		}
		image, err := sess.Pull(cmd.Context(), req)
		if err != nil {
			return err
		}
		sess.SayAll(image.GetNotices())
		if *asJSON {
			return output.WriteJSON(sess.Stdout, image)
		}
		return sess.Println(image.GetDigest())
	}
	return cmd
}

func readPassword(sess *session.Session) (string, error) {
	if terminal.Is(sess.Stdin) {
		return "", cmdline.Usagef("--username reads the password from stdin, and a terminal would show it; use a pipe or a file")
	}
	text, err := io.ReadAll(io.LimitReader(sess.Stdin, maxPasswordBytes+1))
	password := strings.TrimRight(string(text), "\r\n")
	if err == nil && (password == "" || len(text) > maxPasswordBytes) {
		err = cmdline.Usagef("--username needs a password of 1 to %d bytes on stdin", maxPasswordBytes)
	}
	return password, err
}

func pruneImagesCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:        "prune [IMAGE...] [flags]",
		Short:      "Remove images that no sandbox uses, and list them",
		Long:       "Prune removes the images named, by reference, path or digest, or else all of\nyours that no sandbox uses.",
		Example:    "  supctl images prune debian:13\n  sudo supctl images prune --all-owners --unused-for 720h",
		SuggestFor: []string{"rm"},
		Args:       cmdline.Operands("[IMAGE...]"),
	}
	req, asJSON := &cordonv1.PruneImagesRequest{}, cmdline.OutputFlag(cmd)
	cmd.Flags().Var(cmdline.Func(func(value string) error { return cmdline.SetProtoDuration(&req.UnusedFor, value) }),
		"unused-for", "only images not pulled or launched for `DURATION`")
	cmd.Flags().BoolVar(&req.AllOwners, "all-owners", false, "prune every caller's images; admins only")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		for _, arg := range args {
			var spec cordonv1.Spec
			if err := specflag.SetImage(&spec, arg); err != nil {
				return cmdline.Usagef("%w", err)
			}
			req.Images = append(req.Images, cmp.Or(spec.GetImage().GetSource(), arg))
		}
		images, err := sess.Client.PruneImages(cmd.Context(), req)
		if err != nil {
			return err
		}
		return writeImages(sess, &cordonv1.PruneImagesResponse{Images: images}, *asJSON)
	}
	return cmd
}
