package specflag

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
)

// AddMetadata gives a command the flags that set labels and annotations, and with canRemove those that remove them.
func AddMetadata(cmd *cobra.Command, canRemove bool) *cordonv1.MetadataChange {
	change := &cordonv1.MetadataChange{}
	AddLabels(cmd, &change.Labels, "set the label `K=V`; repeatable")
	cmd.Flags().Var(cmdline.Func(func(value string) error {
		return cmdline.AddEntry(&change.Annotations, cmdline.ParseLabel, value)
	}), "annotation", "set the annotation `K=V`; repeatable")
	if canRemove {
		cmd.Flags().StringArrayVar(&change.RemoveLabels, "remove-label", nil, "remove the label `K`; repeatable")
		cmd.Flags().StringArrayVar(&change.RemoveAnnotations, "remove-annotation", nil, "remove the annotation `K`; repeatable")
	}
	return change
}

// AddLabels gives a command the flag --label.
func AddLabels(cmd *cobra.Command, labels *map[string]string, usage string) {
	cmd.Flags().Var(cmdline.Func(func(value string) error { return cmdline.AddEntry(labels, cmdline.ParseLabel, value) }), "label", usage)
}

// AddLifetime gives a command the flags of a spec's lifetime. change applies them, and reports whether any was given.
func AddLifetime(cmd *cobra.Command) (change func(*cordonv1.Lifetime) (bool, error)) {
	var edits []func(*cordonv1.Spec) error
	for _, f := range table() {
		if strings.HasPrefix(f.field, "lifetime.") {
			cmd.Flags().Var(cmdline.Func(func(value string) error {
				edits = append(edits, func(spec *cordonv1.Spec) error { return f.edit(spec, value) })
				return nil
			}), f.name, f.usage)
		}
	}
	return func(lifetime *cordonv1.Lifetime) (_ bool, err error) {
		for _, edit := range edits {
			err = errors.Join(err, edit(&cordonv1.Spec{Lifetime: lifetime}))
		}
		return len(edits) > 0, err
	}
}

func applyAnnotation(spec *cordonv1.Spec, value string) error {
	return cmdline.AddEntry(&spec.Annotations, cmdline.ParseLabel, value)
}
